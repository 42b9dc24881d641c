//! A TLS stream that holds no buffer while it is idle.
//!
//! rustls's ordinary connection keeps 4 KB for reading, which would be most of an idle device's
//! cost. So this drives its unbuffered API: records are read into one buffer for the whole thread,
//! and only an unfinished record, unread text or unsent bytes are kept.

use std::cell::RefCell;
use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf as _, BytesMut};
use rustls::ServerConfig;
use rustls::server::{ServerConnectionData, UnbufferedServerConnection};
use rustls::unbuffered::{
    ConnectionState, EncodeError, EncryptError, InsufficientSizeError, UnbufferedStatus, WriteTraffic,
};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;

/// Two whole records. Only an outsized handshake message can leave more than one unfinished.
const MAX_UNFINISHED: usize = 36 * 1024;
const MAX_WRITE: usize = 64 * 1024;
/// More than any suite adds to a record.
const RECORD_OVERHEAD: usize = 64;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; 32 * 1024].into());
}

pub(crate) struct TlsStream {
    socket: TcpStream,
    session: Box<Session>,
}

struct Session {
    connection: UnbufferedServerConnection,
    record_bytes: usize,
    unfinished: Vec<u8>,
    unread: BytesMut,
    unsent: BytesMut,
    peer_has_closed: bool,
    has_closed: bool,
}

type Traffic<'a> = WriteTraffic<'a, ServerConnectionData>;

impl TlsStream {
    pub(super) async fn accept(
        socket: TcpStream,
        config: Arc<ServerConfig>,
        record_bytes: usize,
    ) -> io::Result<Self> {
        let connection = UnbufferedServerConnection::new(config).map_err(io::Error::other)?;
        let (unfinished, unread, unsent) = Default::default();
        let session = Session {
            connection,
            record_bytes,
            unfinished,
            unread,
            unsent,
            peer_has_closed: false,
            has_closed: false,
        };
        let mut stream = Self { socket, session: Box::new(session) };
        while stream.session.connection.is_handshaking() {
            if stream.session.peer_has_closed {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            poll_fn(|context| stream.poll_receive(context, &mut ReadBuf::new(&mut []))).await?;
        }
        Ok(stream)
    }

    /// The first decrypted byte, left unread. `None` if the peer closes first.
    pub(crate) async fn peek(&mut self) -> Option<u8> {
        while self.session.unread.is_empty() && !self.session.peer_has_closed {
            poll_fn(|context| self.poll_receive(context, &mut ReadBuf::new(&mut []))).await.ok()?;
        }
        self.session.unread.first().copied()
    }

    /// Reads from the socket once. Text goes to `text`, and what does not fit there is kept.
    fn poll_receive(&mut self, context: &mut Context<'_>, text: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        // TLS itself may owe the peer an answer. A failure to write shows up at the next write.
        let _ = self.poll_send(context);
        let received = SCRATCH.with_borrow_mut(|scratch| {
            let mut records = ReadBuf::new(scratch);
            ready!(Pin::new(&mut self.socket).poll_read(context, &mut records))?;
            // Most devices just close the socket. MQTT and HTTP both notice a message that was cut short.
            self.session.peer_has_closed |= records.filled().is_empty();
            Poll::Ready(self.session.receive(records.filled_mut(), text))
        });
        let _ = self.poll_send(context);
        received
    }

    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let unsent = &mut self.session.unsent;
        while !unsent.is_empty() {
            let count = ready!(Pin::new(&mut self.socket).poll_write(context, unsent))?;
            consume(unsent, count);
        }
        Poll::Ready(Ok(()))
    }
}

/// Frees the buffer once it is used up.
fn consume(buffer: &mut BytesMut, count: usize) {
    buffer.advance(count);
    if buffer.is_empty() {
        *buffer = BytesMut::new();
    }
}

impl Session {
    fn receive(&mut self, records: &mut [u8], text: &mut ReadBuf<'_>) -> io::Result<()> {
        let mut joined = std::mem::take(&mut self.unfinished);
        let records = if joined.is_empty() {
            records
        } else {
            joined.extend_from_slice(records);
            &mut joined
        };
        let used = self.drive(records, text, |_, _| Ok(()))?;
        self.unfinished = records[used..].to_vec();
        // A peer that asks for key updates and never reads could otherwise fill `unsent`.
        if self.unfinished.len() > MAX_UNFINISHED || self.unsent.len() > 2 * MAX_WRITE {
            return Err(io::Error::other("too much unfinished TLS data"));
        }
        Ok(())
    }

    /// Runs `write` with the means to encrypt, and the bytes to add to.
    fn send(
        &mut self,
        write: impl FnOnce(&mut Traffic<'_>, &mut BytesMut) -> io::Result<()>,
    ) -> io::Result<()> {
        let (mut unfinished, mut has_run) = (std::mem::take(&mut self.unfinished), false);
        let used = self.drive(&mut unfinished, &mut ReadBuf::new(&mut []), |traffic, unsent| {
            has_run = true;
            write(traffic, unsent)
        })?;
        unfinished.drain(..used);
        self.unfinished = unfinished;
        if has_run { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
    }

    /// Feeds rustls until it wants more, and says how much of `records` it is done with.
    fn drive(
        &mut self,
        records: &mut [u8],
        text: &mut ReadBuf<'_>,
        when_open: impl FnOnce(&mut Traffic<'_>, &mut BytesMut) -> io::Result<()>,
    ) -> io::Result<usize> {
        let mut used = 0;
        loop {
            let UnbufferedStatus { discard, state } =
                self.connection.process_tls_records(&mut records[used..]);
            used += discard;
            match state {
                Ok(ConnectionState::ReadTraffic(mut traffic)) => {
                    while let Some(record) = traffic.next_record().transpose().map_err(io::Error::other)? {
                        used += record.discard;
                        let (fits, rest) =
                            record.payload.split_at(record.payload.len().min(text.remaining()));
                        text.put_slice(fits);
                        self.unread.extend_from_slice(rest);
                    }
                }
                Ok(ConnectionState::EncodeTlsData(mut data)) => {
                    append(&mut self.unsent, 0, |room| match data.encode(room) {
                        Err(EncodeError::InsufficientSize(size)) => Ok(Err(size)),
                        other => other.map(Ok).map_err(io::Error::other),
                    })?
                }
                Ok(ConnectionState::TransmitTlsData(data)) => data.done(),
                Ok(ConnectionState::PeerClosed) => self.peer_has_closed = true,
                Ok(ConnectionState::WriteTraffic(mut traffic)) => {
                    return when_open(&mut traffic, &mut self.unsent).map(|()| used);
                }
                Ok(_) => return Ok(used),
                Err(error) => {
                    self.queue_alert(&mut records[used..]);
                    (self.peer_has_closed, self.has_closed) = (true, true);
                    return Err(io::Error::other(error));
                }
            }
        }
    }

    /// After an error rustls has one alert to give, which tells the client why.
    fn queue_alert(&mut self, records: &mut [u8]) {
        if self.connection.wants_write()
            && let Ok(ConnectionState::EncodeTlsData(mut alert)) =
                self.connection.process_tls_records(records).state
        {
            let _ = append(&mut self.unsent, RECORD_OVERHEAD, |room| {
                alert.encode(room).map(Ok).map_err(io::Error::other)
            });
        }
    }
}

/// Lets `write` fill room at the end of `bytes`: first `guess` bytes, then as many as it asks for.
fn append(
    bytes: &mut BytesMut,
    guess: usize,
    mut write: impl FnMut(&mut [u8]) -> io::Result<Result<usize, InsufficientSizeError>>,
) -> io::Result<()> {
    let (start, mut room) = (bytes.len(), guess);
    loop {
        bytes.resize(start + room, 0);
        match write(&mut bytes[start..]).inspect_err(|_| bytes.truncate(start))? {
            Ok(written) => {
                bytes.truncate(start + written);
                return Ok(());
            }
            Err(InsufficientSizeError { required_size }) => room = required_size,
        }
    }
}

fn sized(result: Result<usize, EncryptError>) -> io::Result<Result<usize, InsufficientSizeError>> {
    match result {
        Err(EncryptError::InsufficientSize(size)) => Ok(Err(size)),
        other => other.map(Ok).map_err(io::Error::other),
    }
}

impl AsyncRead for TlsStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        text: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let (before, unread) = (text.filled().len(), &mut self.session.unread);
        if !unread.is_empty() {
            let count = unread.len().min(text.remaining());
            text.put_slice(&unread[..count]);
            consume(unread, count);
        }
        while text.filled().len() == before && text.remaining() > 0 && !self.session.peer_has_closed {
            ready!(self.poll_receive(context, text))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for TlsStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        text: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.session.has_closed {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        ready!(self.poll_send(context))?;
        let (text, record_bytes) = (&text[..text.len().min(MAX_WRITE)], self.session.record_bytes);
        self.session.send(|traffic, unsent| {
            unsent.reserve(text.len() + text.len().div_ceil(record_bytes) * RECORD_OVERHEAD);
            text.chunks(record_bytes).try_for_each(|record| {
                append(unsent, record.len() + RECORD_OVERHEAD, |room| sized(traffic.encrypt(record, room)))
            })
        })?;
        let _ = self.poll_send(context)?;
        Poll::Ready(Ok(text.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_send(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.session.has_closed, true) {
            self.session.send(|traffic, unsent| {
                append(unsent, RECORD_OVERHEAD, |room| sized(traffic.queue_close_notify(room)))
            })?;
        }
        ready!(self.poll_send(context))?;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
