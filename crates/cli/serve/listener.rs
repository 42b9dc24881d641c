use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use rustix::io::Errno;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use weirgate_gateway::{Lobby, Visitor};

/// In a storm, connections wait here, in the kernel, where they cost us nothing.
const BACKLOG: u32 = 16_384;
const AFTER_FAILURE: Duration = Duration::from_millis(20);

pub(super) struct Listener {
    socket: TcpListener,
    pub(super) address: SocketAddr,
}

impl Listener {
    pub(super) fn bind(setting: &str, address: SocketAddr) -> Result<Self> {
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            // Accepted sockets inherit these.
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            socket.bind(address)?;
            let socket = socket.listen(BACKLOG)?;
            socket.local_addr().map(|address| Self { socket, address })
        };
        bind().with_context(|| format!("cannot listen on {address} (--{setting})"))
    }

    /// Where a program on this machine can connect.
    pub(super) fn reachable_address(&self) -> SocketAddr {
        if self.address.ip().is_unspecified() {
            (Ipv4Addr::LOCALHOST, self.address.port()).into()
        } else {
            self.address
        }
    }

    pub(super) async fn accept_forever<Work>(
        self,
        lobby: Arc<Lobby>,
        serve: impl Fn(TcpStream, Visitor) -> Work,
    ) where
        Work: Future<Output = ()> + Send + 'static,
    {
        let mut last_warning = None::<tokio::time::Instant>;
        loop {
            match self.socket.accept().await {
                Ok((socket, peer)) => drop(tokio::spawn(serve(socket, lobby.enter(peer.ip()).await))),
                Err(error) if Errno::from_io_error(&error) == Some(Errno::CONNABORTED) => {}
                // Mostly this is the open-file limit.
                Err(error) => {
                    if last_warning.is_none_or(|last| last.elapsed() > Duration::from_secs(60)) {
                        last_warning = Some(tokio::time::Instant::now());
                        tracing::warn!(%error, listener = %self.address, "cannot accept connections; they wait until there is room");
                    }
                    let pause = if lobby.make_room() { Duration::from_millis(1) } else { AFTER_FAILURE };
                    tokio::time::sleep(pause).await;
                }
            }
        }
    }
}
