//! The admin port: TLS from anyone, and clear text from loopback.

use std::convert::Infallible;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::TcpStream;
use tokio_util::either::Either;
use weirgate_api::{Api, Body, boxed, refuse};
use weirgate_console::Console;
use weirgate_gateway::{Refusal, Visitor};

use super::certificates::Certificates;
use super::tls::{self, Acceptor};
use crate::config::Config;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(20);
/// Also how long an HTTP/1 connection may sit idle, and any may go without signing in.
const HEADER_DEADLINE: Duration = Duration::from_secs(120);
const MAX_HEADER_BYTES: usize = 128 * 1024;
const LAST_REQUESTS: Duration = Duration::from_secs(2);

pub(super) struct AdminDoor {
    api: Api,
    console: Console,
    tls: Acceptor,
    takes_cleartext: bool,
}

impl AdminDoor {
    pub(super) fn new(
        api: Api,
        console: Console,
        certificates: Arc<Certificates>,
        config: &Config,
    ) -> Result<Self> {
        Ok(Self {
            api,
            console,
            tls: Acceptor::for_operators(certificates)?,
            takes_cleartext: config.admin_cleartext,
        })
    }

    pub(super) async fn serve(self: Arc<Self>, socket: TcpStream, visitor: Visitor) {
        let open = async {
            match tls::peek(&socket).await? {
                tls::FIRST_BYTE => self.tls.accept(socket).await.ok().map(Either::Left),
                _ => Some(Either::Right(socket)),
            }
        };
        let stream = tokio::select! {
            stream = tokio::time::timeout(HANDSHAKE_DEADLINE, open) => stream.ok().flatten(),
            () = visitor.dismissed() => None,
        };
        let Some(stream) = stream else { return };

        let (is_tls, visitor) = (matches!(stream, Either::Left(_)), Arc::new(visitor));
        let service = service_fn(|request| {
            let (door, visitor) = (self.clone(), visitor.clone());
            async move { Ok::<_, Infallible>(door.answer(request, &visitor, is_tls).await) }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder
            .http1()
            .timer(TokioTimer::new())
            .header_read_timeout(HEADER_DEADLINE)
            .max_buf_size(MAX_HEADER_BYTES);
        builder.http2().timer(TokioTimer::new()).keep_alive_interval(Duration::from_secs(60));
        let mut connection = pin!(builder.serve_connection(TokioIo::new(stream), service));
        let stays_a_stranger = async {
            tokio::time::sleep(HEADER_DEADLINE).await;
            !visitor.has_signed_in()
        };
        tokio::select! {
            _ = connection.as_mut() => return,
            () = visitor.dismissed() => {}
            true = stays_a_stranger => {}
        }
        connection.as_mut().graceful_shutdown();
        let _ = tokio::time::timeout(LAST_REQUESTS, connection).await;
    }

    async fn answer(&self, request: Request<Incoming>, visitor: &Visitor, is_tls: bool) -> Response<Body> {
        if let Some(reply) = self.api.health(request.uri().path()) {
            return boxed(reply);
        }
        if !(is_tls || self.takes_cleartext || visitor.address.is_loopback()) {
            let cure = "Clear text is taken from loopback only. Use https with the gateway's CA, or set admin-cleartext.";
            return refuse(&request, &Refusal::Denied(cure.into()));
        }
        if Api::serves(&request) {
            return self.api.answer(request, visitor).await;
        }
        boxed(self.console.answer(request, visitor, is_tls).await)
    }
}
