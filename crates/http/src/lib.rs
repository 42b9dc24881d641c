//! The HTTP bridge for devices, and the way into MQTT over WebSocket.

mod bridge;
mod messages;
mod websocket;

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use weirgate_gateway::{Gateway, Visitor};

pub use crate::websocket::WebSocket;

const MAX_HEADER_BYTES: usize = 16 * 1024;
/// A connection is closed after one to two of these with no request under way, or after one if no
/// device has signed in on it.
const IDLE: Duration = Duration::from_secs(120);
const STRANGER_IDLE: Duration = Duration::from_secs(20);
/// How long a dismissed connection may take to finish its request.
const LAST_REQUEST: Duration = Duration::from_secs(10);

/// What the requests of one connection share.
struct Connection {
    gateway: Arc<Gateway>,
    visitor: Arc<Visitor>,

    /// Counts each signed-in request's start and end, so it is odd while one is under way.
    steps: AtomicU64,
    upgrade: Mutex<Option<OnUpgrade>>,
}

/// Serves one connection until it ends, or until it turns into a WebSocket that carries MQTT.
pub async fn serve<S>(gateway: Arc<Gateway>, stream: S, visitor: Arc<Visitor>) -> Option<WebSocket>
where
    S: AsyncRead + AsyncWrite + Unpin + Send + 'static,
{
    let shared = Connection { gateway, visitor, steps: 0.into(), upgrade: None.into() };
    let service = service_fn(|request| async { Ok::<_, Infallible>(shared.answer(request).await) });
    let mut builder = http1::Builder::new();
    // Google's own ESP8266 sample puts two spaces after POST.
    builder.allow_multiple_spaces_in_request_line_delimiters(true);
    // Timeouts are kept below, with one timer for the connection rather than one for each request.
    builder.header_read_timeout(None).half_close(true).writev(false).max_buf_size(MAX_HEADER_BYTES);
    let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());

    let idle = async {
        tokio::time::sleep(STRANGER_IDLE).await;
        let mut seen = 0;
        while seen % 2 == 1 || seen != shared.steps.load(Relaxed) {
            seen = shared.steps.load(Relaxed);
            tokio::time::sleep(IDLE).await;
        }
    };
    tokio::select! {
        biased;
        _ = connection.as_mut() => {}
        () = idle => return None,
        () = shared.visitor.dismissed() => {
            if shared.visitor.has_signed_in() {
                connection.as_mut().graceful_shutdown();
                let _ = Box::pin(tokio::time::timeout(LAST_REQUEST, connection)).await;
            }
            return None;
        }
    }
    let upgrade = shared.upgrade.lock().take()?;
    Some(Box::pin(WebSocket::over(upgrade.await.ok()?, shared.visitor.clone())).await)
}
