//! TLS for every listener: its settings, the queue before handshakes, and why one failed.

mod stream;

use std::io;
use std::num::NonZero;
use std::sync::Arc;

use anyhow::Result;
use rustls::crypto::CryptoProvider;
use rustls::crypto::aws_lc_rs::{Ticketer, default_provider, kx_group};
use rustls::server::{NoServerSessionStorage, ResolvesServerCert};
use rustls::{AlertDescription, Error, ServerConfig};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

pub(super) use self::stream::TlsStream;

/// A handshake record, which no MQTT or HTTP client starts with.
pub(super) const FIRST_BYTE: u8 = 0x16;
/// With its header and the largest overhead of any suite, a record is then at most 1,400 bytes,
/// which fits the 2 KB buffer of a small mbedTLS build. Handshake messages are not cut.
const SMALL_RECORD: usize = 1_400 - 29;
const FULL_RECORD: usize = 16 * 1024;
const HANDSHAKES_PER_CORE: usize = 4;

pub(super) struct Acceptor {
    config: Arc<ServerConfig>,
    record_bytes: usize,
    turns: Semaphore,
}

impl Acceptor {
    /// Names no protocol, so whatever ALPN a device offers is ignored.
    pub(super) fn for_devices(certificates: Arc<dyn ResolvesServerCert>) -> Result<Self> {
        Self::new(certificates, &[], SMALL_RECORD)
    }

    pub(super) fn for_operators(certificates: Arc<dyn ResolvesServerCert>) -> Result<Self> {
        Self::new(certificates, &["h2", "http/1.1"], FULL_RECORD)
    }

    fn new(
        certificates: Arc<dyn ResolvesServerCert>,
        protocols: &[&str],
        record_bytes: usize,
    ) -> Result<Self> {
        // The client's order decides, and some offer P-384 first, which costs six times as much.
        let kx_groups = vec![kx_group::X25519, kx_group::SECP256R1, kx_group::X25519MLKEM768];
        let mut provider = CryptoProvider { kx_groups, ..default_provider() };
        // Processors speed up SHA-256 and not SHA-384, which would be a tenth of a handshake's cost.
        provider
            .cipher_suites
            .sort_by_key(|suite| suite.suite().as_str().is_some_and(|name| name.ends_with("SHA384")));
        let builder = ServerConfig::builder_with_provider(Arc::new(provider));
        let mut config = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_cert_resolver(certificates);
        config.ignore_client_order = true;
        config.alpn_protocols = protocols.iter().map(|name| name.as_bytes().to_vec()).collect();
        (config.ticketer, config.send_tls13_tickets) = (Ticketer::new()?, 1);
        config.session_storage = Arc::new(NoServerSessionStorage {});
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Ok(Self {
            config: Arc::new(config),
            record_bytes,
            turns: Semaphore::new(HANDSHAKES_PER_CORE * cores),
        })
    }

    /// Call it once the client has spoken.
    ///
    /// In a storm, clients queue here, before the costly step. Only a few pass each time the runtime
    /// polls for I/O, so connected devices, and those waiting for CONNACK, are served in between.
    pub(super) async fn accept(&self, socket: TcpStream) -> io::Result<TlsStream> {
        let turn = self.turns.acquire().await;
        tokio::task::yield_now().await;
        drop(turn);
        TlsStream::accept(socket, self.config.clone(), self.record_bytes).await
    }
}

/// The first byte, left unread. `None` if the peer closes first.
pub(super) async fn peek(socket: &TcpStream) -> Option<u8> {
    let mut first = [0];
    socket.peek(&mut first).await.ok().filter(|&count| count == 1).map(|_| first[0])
}

/// The likely cause of a failed handshake, and its cure.
pub(super) fn explain(error: &io::Error) -> String {
    use AlertDescription::{BadCertificate, CertificateExpired, CertificateUnknown, DecryptError, UnknownCA};
    let check = "Check that it trusts this gateway's CA (`weirgate ca`), that it connects by a name given with --hostname, and its clock";
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::AlertReceived(UnknownCA | DecryptError)) => {
            "the client does not trust our certificate. Give it this gateway's CA (`weirgate ca`).".into()
        }
        Some(Error::AlertReceived(CertificateExpired)) => {
            "the client takes our certificate for expired or not yet valid. Set its clock.".into()
        }
        Some(Error::AlertReceived(alert @ (BadCertificate | CertificateUnknown))) => {
            format!("the client rejected our certificate ({alert:?}). {check}.")
        }
        Some(Error::PeerIncompatible(why)) => {
            format!(
                "the client offers nothing that we take ({why:?}). It needs TLS 1.2 or 1.3, ECDHE on P-256 or X25519, and AES-GCM or ChaCha20."
            )
        }
        Some(other) => format!("{other}. {check}."),
        None => format!("the client hung up. {check}."),
    }
}
