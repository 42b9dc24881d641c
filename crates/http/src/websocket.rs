//! A WebSocket as a plain byte stream, which is all that MQTT asks of it [MQTT-6.0.0-2].

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use futures_util::{SinkExt as _, StreamExt as _};
use hyper::header::{
    CONNECTION, HeaderValue, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, UPGRADE,
};
use hyper::upgrade::Upgraded;
use hyper::{HeaderMap, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt as _, AsyncWrite, Join, ReadBuf, ReadHalf, Take, WriteHalf};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;
use tokio_tungstenite::tungstenite::protocol::{Role, WebSocketConfig};
use weirgate_gateway::{Refusal, Visitor};
use weirgate_rest::Reply;

/// Room for the largest MQTT packet in one message, with a few small ones.
const MAX_MESSAGE_BYTES: usize = 512 * 1024;
const STRANGER_BYTES: u64 = 32 * 1024;
const MAX_WRITE_BYTES: usize = 16 * 1024;

pub struct WebSocket {
    inner: WebSocketStream<Join<Rationed, WriteHalf<TokioIo<Upgraded>>>>,
    unread: Bytes,
}

/// A whole message is buffered before MQTT sees any of it, so a stranger may send only this much.
struct Rationed {
    reader: Take<ReadHalf<TokioIo<Upgraded>>>,
    visitor: Arc<Visitor>,
}

impl AsyncRead for Rationed {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.visitor.has_signed_in() {
            Pin::new(self.reader.get_mut()).poll_read(context, buffer)
        } else {
            // MQTT reads nothing more from a CONNECT until its answer, so this ends no good client.
            Pin::new(&mut self.reader).poll_read(context, buffer)
        }
    }
}

/// The reply that switches a connection to MQTT over WebSocket.
pub(crate) fn accept(headers: &HeaderMap) -> Result<Reply, Refusal> {
    let is_upgrade =
        headers.get(UPGRADE).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"websocket"));
    let key = headers.get(SEC_WEBSOCKET_KEY).filter(|_| is_upgrade);
    let accept = key.and_then(|key| HeaderValue::try_from(derive_accept_key(key.as_bytes())).ok());
    let accept =
        accept.ok_or_else(|| Refusal::invalid("A request for /mqtt", "must be a WebSocket handshake"))?;
    let offered = headers
        .get_all(SEC_WEBSOCKET_PROTOCOL)
        .iter()
        .flat_map(|list| list.to_str().unwrap_or_default().split(','));
    let protocol = offered
        .map(str::trim)
        .filter(|name| name.starts_with("mqtt"))
        .min()
        .and_then(|name| name.try_into().ok());

    let mut reply = Reply::default();
    *reply.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
    let fixed = [(CONNECTION, "Upgrade"), (UPGRADE, "websocket")]
        .map(|(name, value)| (name, HeaderValue::from_static(value)));
    reply.headers_mut().extend(fixed.into_iter().chain([(SEC_WEBSOCKET_ACCEPT, accept)]));
    reply.headers_mut().extend(protocol.map(|protocol| (SEC_WEBSOCKET_PROTOCOL, protocol)));
    Ok(reply)
}

impl WebSocket {
    pub(crate) async fn over(upgraded: Upgraded, visitor: Arc<Visitor>) -> Self {
        let (reader, writer) = tokio::io::split(TokioIo::new(upgraded));
        let stream = tokio::io::join(Rationed { reader: reader.take(STRANGER_BYTES), visitor }, writer);
        let config = WebSocketConfig::default()
            .read_buffer_size(2048)
            .write_buffer_size(0)
            .max_write_buffer_size(4 * MAX_WRITE_BYTES)
            .max_frame_size(Some(MAX_MESSAGE_BYTES))
            .max_message_size(Some(MAX_MESSAGE_BYTES));
        Self {
            inner: WebSocketStream::from_raw_socket(stream, Role::Server, Some(config)).await,
            unread: Bytes::new(),
        }
    }
}

impl AsyncRead for WebSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        while self.unread.is_empty() {
            match ready!(self.inner.poll_next_unpin(context)).transpose().map_err(io::Error::other)? {
                Some(Message::Binary(bytes)) => self.unread = bytes,
                Some(Message::Text(_)) => {
                    return Poll::Ready(Err(io::Error::other("MQTT travels in binary messages")));
                }
                Some(Message::Close(_)) | None => return Poll::Ready(Ok(())),
                Some(_) => {}
            }
        }
        let count = self.unread.len().min(buffer.remaining());
        buffer.put_slice(&self.unread.split_to(count));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for WebSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.inner.poll_ready_unpin(context)).map_err(io::Error::other)?;
        let bytes = &bytes[..bytes.len().min(MAX_WRITE_BYTES)];
        self.inner
            .start_send_unpin(Message::Binary(Bytes::copy_from_slice(bytes)))
            .map_err(io::Error::other)?;
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.poll_flush_unpin(context).map_err(io::Error::other)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.inner.poll_close_unpin(context).map_err(io::Error::other)
    }
}
