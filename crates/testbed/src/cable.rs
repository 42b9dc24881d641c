use anyhow::Result;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

/// A way to a loopback port that can be cut. Nothing then gets through, and nothing is closed.
pub struct Cable {
    pub port: u16,
    _task: JoinSet<()>,
}

impl Cable {
    pub async fn to(target: u16, is_cut: watch::Receiver<bool>) -> Result<Self> {
        let (listener, mut task) = (TcpListener::bind("127.0.0.1:0").await?, JoinSet::new());
        let port = listener.local_addr()?.port();
        task.spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((near, _)) = listener.accept().await {
                connections.spawn(carry(near, target, is_cut.clone()));
                while connections.try_join_next().is_some() {}
            }
        });
        Ok(Self { port, _task: task })
    }
}

async fn carry(mut near: TcpStream, target: u16, mut is_cut: watch::Receiver<bool>) -> Result<()> {
    let mut copying = Box::pin(async {
        let mut far = TcpStream::connect(("127.0.0.1", target)).await?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        tokio::io::copy_bidirectional(&mut near, &mut far).await
    });
    loop {
        is_cut.wait_for(|&cut| !cut).await?;
        tokio::select! {
            ended = &mut copying => return Ok(ended.map(drop)?),
            changed = is_cut.changed() => changed?,
        }
    }
}
