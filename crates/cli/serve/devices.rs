//! From an accepted socket on a device port to the bridge that it is for.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use proxy_header::{ParseConfig, ProxyHeader};
use tokio::io::AsyncReadExt as _;
use tokio::net::TcpStream;
use tokio_util::either::Either;
use weirgate_gateway::{Bridge, Gateway, Lobby, Origin, Refusal, Visitor};

use super::certificates::Certificates;
use super::tls::{self, Acceptor, TlsStream};
use crate::config::Config;

/// A small processor can need most of this for one handshake.
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);
const MAX_PROXY_HEADER_BYTES: usize = 4096;

type Stream = Either<TlsStream, TcpStream>;

pub(super) struct DeviceDoors {
    gateway: Arc<Gateway>,
    lobby: Arc<Lobby>,
    tls: Acceptor,
    takes_cleartext: bool,
    balancers: Vec<IpNet>,
}

impl DeviceDoors {
    pub(super) fn new(
        gateway: Arc<Gateway>,
        lobby: Arc<Lobby>,
        certificates: Arc<Certificates>,
        config: &Config,
    ) -> Result<Self> {
        let (takes_cleartext, balancers) = (config.device_cleartext, config.proxy_protocol_from.clone());
        Ok(Self { gateway, lobby, tls: Acceptor::for_devices(certificates)?, takes_cleartext, balancers })
    }

    /// Each stage but MQTT is boxed, so that an idle MQTT connection's task is no larger than it needs.
    pub(super) async fn serve(self: Arc<Self>, socket: TcpStream, mut visitor: Visitor, port: Bridge) {
        let Some((mut stream, first_byte)) = Box::pin(self.open(socket, &mut visitor, port)).await else {
            return;
        };
        if port == Bridge::Mqtt || first_byte == weirgate_mqtt::FIRST_BYTE {
            return weirgate_mqtt::serve(&self.gateway, &mut stream, &visitor).await;
        }
        let visitor = Arc::new(visitor);
        if let Some(websocket) = Box::pin(weirgate_http::serve(self.gateway.clone(), stream, visitor.clone()))
            .await
            .map(Box::new)
            .as_mut()
        {
            weirgate_mqtt::serve(&self.gateway, websocket, &visitor).await;
        }
    }

    /// The stream, and its first byte in the clear.
    async fn open(
        &self,
        mut socket: TcpStream,
        visitor: &mut Visitor,
        bridge: Bridge,
    ) -> Option<(Stream, u8)> {
        let deadline = tokio::time::Instant::now() + HANDSHAKE_DEADLINE;
        let opened = async {
            if self.balancers.iter().any(|network| network.contains(&visitor.address))
                && let Some(source) =
                    before(deadline, visitor, "its PROXY header", read_proxy_header(&mut socket)).await?
            {
                // The balancer's own place is given up first, or a full lobby would wait for itself.
                visitor.signed_in();
                *visitor = self.lobby.enter(source).await;
            }
            before(deadline, visitor, "its TLS handshake", self.secure(socket)).await
        };
        let opened = opened.await.inspect_err(|refusal| {
            // One that leaves without a word is a health check or a port scan.
            if *refusal != Refusal::ConnectionLost {
                self.gateway.turn_away(
                    Origin { bridge, address: visitor.address },
                    refusal,
                    self.gateway.clock.now(),
                );
            }
        });
        opened.ok()
    }

    async fn secure(&self, socket: TcpStream) -> Result<(Stream, u8), Refusal> {
        let first_byte = tls::peek(&socket).await.ok_or(Refusal::ConnectionLost)?;
        if first_byte == tls::FIRST_BYTE {
            let mut stream =
                self.tls.accept(socket).await.map_err(|error| Refusal::Handshake(tls::explain(&error)))?;
            let first_byte = stream.peek().await.ok_or(Refusal::ConnectionLost)?;
            Ok((Either::Left(stream), first_byte))
        } else if self.takes_cleartext {
            Ok((Either::Right(socket), first_byte))
        } else {
            Err(Refusal::Handshake("the client sent clear text. Turn TLS on in the client; a balancer that sends the PROXY protocol must be listed in proxy-protocol-from.".into()))
        }
    }
}

async fn before<T>(
    deadline: tokio::time::Instant,
    visitor: &Visitor,
    what: &'static str,
    work: impl Future<Output = Result<T, Refusal>>,
) -> Result<T, Refusal> {
    tokio::select! {
        biased;
        done = work => done,
        () = visitor.dismissed() => Err(Refusal::ConnectionLost),
        () = tokio::time::sleep_until(deadline) => Err(Refusal::TooSlow(what)),
    }
}

/// Reads exactly the header. It has no source if the balancer speaks for itself.
async fn read_proxy_header(socket: &mut TcpStream) -> Result<Option<IpAddr>, Refusal> {
    let (mut header, mut peeked) = (Vec::new(), [0; 256]);
    loop {
        let count =
            socket.peek(&mut peeked).await.ok().filter(|&count| count > 0).ok_or(Refusal::ConnectionLost)?;
        let taken = header.len();
        header.extend_from_slice(&peeked[..count]);
        let (source, end) = match ProxyHeader::parse(
            &header,
            ParseConfig { include_tlvs: false, ..ParseConfig::default() },
        ) {
            Ok((parsed, end)) => (Some(parsed.proxied_address().map(|address| address.source.ip())), end),
            Err(proxy_header::Error::BufferTooShort) if header.len() < MAX_PROXY_HEADER_BYTES => {
                (None, header.len())
            }
            Err(_) => {
                return Err(Refusal::Malformed(
                    "a balancer in proxy-protocol-from must start with a PROXY header".into(),
                ));
            }
        };
        socket
            .read_exact(&mut peeked[..end.saturating_sub(taken)])
            .await
            .map_err(|_| Refusal::ConnectionLost)?;
        if let Some(source) = source {
            return Ok(source);
        }
    }
}
