//! The task that moves bytes and time between a stream and a [`Connection`].

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt as _, ReadBuf};
use tokio::task::coop::unconstrained;
use weirgate_gateway::quota::Instant;
use weirgate_gateway::{Clock, Gateway, Visitor};

use crate::Connection;

/// After this many reads or writes in a row, other connections get their turn.
const ROUNDS: usize = 8;
/// Closing a socket that has unread input resets it, and the peer may then lose what we wrote last.
/// So its input is read and dropped until it closes too, or for this long.
const LINGER: Duration = Duration::from_secs(3);
const LONGEST_SLEEP: Duration = Duration::from_secs(86_400);

thread_local! {
    /// Connections read into this one buffer, and copy out only what they keep.
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; 64 * 1024].into());
}

/// Serves one client until either side closes, or the visitor is dismissed.
pub async fn serve<S: AsyncRead + AsyncWrite + Unpin>(
    gateway: &Arc<Gateway>,
    stream: &mut S,
    visitor: &Visitor,
) {
    let clock = &gateway.clock;
    let mut connection = Connection::new(gateway.clone(), visitor.address, clock.now());
    let (mut dismissed, mut timer) = (pin!(visitor.dismissed()), pin!(tokio::time::sleep(LONGEST_SLEEP)));
    let (mut timer_is_for, mut is_dismissed, mut has_signed_in) = (Instant::NEVER, false, false);

    poll_fn(|context| {
        for _ in 0..ROUNDS {
            let has_read = read(&mut connection, stream, clock, context);
            let now = clock.now();
            // This task's waker never changes, so what has been polled once need not be until it is due.
            let may_be_dismissed = !has_signed_in || visitor.is_closing_time();
            if !is_dismissed && may_be_dismissed && dismissed.as_mut().poll(context).is_ready() {
                is_dismissed = true;
                connection.handle_shutdown(now);
            }
            let was_reading = connection.wants_input();
            connection.poll(context, now);
            if !has_signed_in && connection.has_signed_in() {
                has_signed_in = true;
                visitor.signed_in();
            }
            let has_written = write(&mut connection, stream, context).unwrap_or_else(|_| {
                connection.handle_broken(now);
                false
            });
            if connection.is_closed() {
                return Poll::Ready(());
            }

            // The deadline moves with every packet, so the timer is set only when it must fire sooner.
            let deadline = connection.deadline().min(now.instant + LONGEST_SLEEP);
            let is_reset = deadline < timer_is_for;
            if is_reset {
                timer_is_for = deadline;
                timer.as_mut().reset(tokio::time::Instant::now() + deadline.since(now.instant));
            }
            let has_fired = (is_reset || now.instant >= timer_is_for)
                && pin!(unconstrained(timer.as_mut())).poll(context).is_ready();
            if has_fired {
                timer_is_for = Instant::NEVER;
            }
            if !(has_read || has_written || has_fired || connection.wants_input() != was_reading) {
                return Poll::Pending;
            }
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;

    // A stranger is owed nothing, and may have been dismissed to free this very socket.
    if has_signed_in || !is_dismissed {
        timer.as_mut().reset(tokio::time::Instant::now() + LINGER);
        tokio::select! {
            () = linger(stream) => {}
            () = timer => {}
        }
    }
}

/// Says whether there may be more to read right away.
fn read<S: AsyncRead + Unpin>(
    connection: &mut Connection,
    stream: &mut S,
    clock: &Clock,
    context: &mut Context<'_>,
) -> bool {
    SCRATCH.with_borrow_mut(|scratch| {
        for round in 0..ROUNDS {
            if !connection.wants_input() {
                return false;
            }
            let mut buffer = ReadBuf::new(scratch);
            match Pin::new(&mut *stream).poll_read(context, &mut buffer) {
                Poll::Ready(Ok(())) if !buffer.filled().is_empty() => {
                    connection.handle_input(buffer.filled(), context, clock.now())
                }
                Poll::Ready(_) => connection.handle_end_of_input(),
                Poll::Pending => {
                    // Without a read before it, this may be stale: the runtime has not yet asked the kernel.
                    if round > 0 {
                        connection.handle_drained();
                    }
                    return false;
                }
            }
        }
        true
    })
}

/// Says whether anything was written.
fn write<S: AsyncWrite + Unpin>(
    connection: &mut Connection,
    stream: &mut S,
    context: &mut Context<'_>,
) -> std::io::Result<bool> {
    let mut has_written = false;
    if !connection.output().is_empty()
        && let Poll::Ready(count) = Pin::new(&mut *stream).poll_write(context, connection.output())?
    {
        connection.consume_output(count);
        has_written = true;
    }
    // The stream wakes us when what it holds back can go.
    let _ = Pin::new(stream).poll_flush(context)?;
    Ok(has_written)
}

async fn linger<S: AsyncRead + AsyncWrite + Unpin>(stream: &mut S) {
    if stream.shutdown().await.is_err() {
        return;
    }
    let mut discard = |context: &mut Context<'_>, scratch: &mut Box<[u8]>| loop {
        let mut buffer = ReadBuf::new(scratch);
        if ready!(Pin::new(&mut *stream).poll_read(context, &mut buffer)).is_err()
            || buffer.filled().is_empty()
        {
            return Poll::Ready(());
        }
    };

    poll_fn(|context| SCRATCH.with_borrow_mut(|scratch| discard(context, scratch))).await;
}
