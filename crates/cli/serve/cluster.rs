//! Starting as one node of a cluster: connecting, moving in, and the secrets that all nodes share.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result, anyhow, bail, ensure};
use async_nats::{ConnectOptions, ServerAddr};
use serde_json::{Value, json};
use weirgate_gateway::quota::Quota;
use weirgate_gateway::registry::Store;
use weirgate_gateway::topics::Engines;
use weirgate_gateway::{Clock, Gateway};

use super::authority::{Authority, check_authority};
use super::{WATCH_FILES_EVERY, open_gateway, with_cause};
use crate::config::{ClusterConfig, Config, without_secrets};
use crate::data_folder::{DataFolder, read_if_present, replace_file, token_from_environment, update_file};
use crate::owner_token;
use crate::text::read_text;

const AUTHORITY: &str = "secrets/authority";
const OWNER_TOKEN: &str = "secrets/owner-token";
/// Names one move, in the database and in the folder, so that a start that was cut short can finish it.
const MOVED_IN: &str = "moved-in";
/// Engines that start beside the node need this long for their first elections.
const START_PATIENCE: Duration = Duration::from_secs(30);
/// What a message holds besides its payload.
const MESSAGE_OVERHEAD: u64 = 16 * 1024;

/// Connects, moves in any data that the folder holds, and leaves the cluster's secrets in the folder.
pub(super) async fn prepare(
    cluster: &ClusterConfig,
    folder: &DataFolder,
    config: &Config,
) -> Result<Engines> {
    let store = Store::open_postgres(cluster.postgres.as_str()).await.map_err(|error| {
        anyhow!("cannot use PostgreSQL at {}: {error}", without_secrets(&cluster.postgres))
    })?;
    let engines = Engines::new(connect_to_nats(cluster, config).await?, store).await?;
    // A wrong database would otherwise make an empty gateway that devices trust.
    ensure!(
        read_if_present(&folder.cluster_mark())?.is_none_or(|name| name == engines.name),
        "{} belongs to another cluster than the one at {}; check the database's name, or give another --data-dir",
        folder.0.display(),
        without_secrets(&cluster.postgres)
    );
    if folder.registry().exists() {
        move_in(&engines, folder, config).await?;
    }
    adopt_secrets(&engines.store, folder).await?;
    update_file(&folder.cluster_mark(), engines.name.as_bytes(), 0o644)?;
    Ok(engines)
}

pub(super) async fn join(engines: &Engines, config: &Config) -> Result<Arc<Gateway>> {
    persist(async || Gateway::join(engines.clone(), Clock::system(), config.gateway.clone()).await.map_err(with_cause))
        .await
        .context("cannot join the cluster; check that its NATS servers have JetStream on, and are one or at least three")
}

/// Returns at once for a single node.
pub(super) async fn become_ready(gateway: &Gateway) -> Result<()> {
    let check =
        async || gateway.health().cluster.and_then(|it| it.trouble).map_or(Ok(()), |why| Err(anyhow!(why)));
    persist(check).await.context("cannot join the cluster")
}

/// A token that is reset on one node replaces the old one on all.
pub(super) async fn share_owner_token(store: Store, folder: DataFolder) {
    while token_from_environment().is_none() {
        tokio::time::sleep(WATCH_FILES_EVERY).await;
        // The gateway reports an outage.
        let _ = tokio::time::timeout(START_PATIENCE, agree_on_owner_token(&store, &folder)).await;
    }
}

/// The folder remembers the token that was last agreed on, which tells a reset here from one elsewhere.
async fn agree_on_owner_token(store: &Store, folder: &DataFolder) -> Result<()> {
    let shared = store.document(OWNER_TOKEN).await?;
    let agreed = read_if_present(&folder.agreed_token_file())?;
    let own = match owner_token::from_file(folder) {
        Ok(own) => own,
        Err(fault) if shared.is_none() => return Err(fault),
        // A damaged copy must not keep this node from hearing of a reset elsewhere.
        Err(_) => None,
    };
    let token = match (shared, own.clone()) {
        (None, own) => {
            store.add_document(OWNER_TOKEN, &own.map_or_else(weirgate_gateway::new_secret, Ok)?).await?
        }
        (Some(_), Some(own)) if agreed.as_ref().is_some_and(|agreed| *agreed != own) => {
            store.update_document(OWNER_TOKEN, None, &own).await.map(|_| own)?
        }
        (Some(shared), _) => shared,
    };
    if own.is_none() && agreed.is_some() {
        warn_of_bad_copy(&folder.token_file());
    }
    if own.as_ref() != Some(&token) {
        folder.write_owner_token(&token)?;
    }
    update_file(&folder.agreed_token_file(), token.as_bytes(), 0o600)
}

fn warn_of_bad_copy(path: &Path) {
    tracing::warn!(file = %path.display(), "this file is missing or damaged; taking the cluster's copy");
}

async fn persist<T>(mut attempt: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    let start = tokio::time::Instant::now();
    loop {
        match attempt().await {
            Err(_) if start.elapsed() < START_PATIENCE => {
                tokio::time::sleep(Duration::from_millis(100)).await
            }
            outcome => return outcome,
        }
    }
}

async fn connect_to_nats(cluster: &ClusterConfig, config: &Config) -> Result<async_nats::Client> {
    // A server that has gone silent is given up before the node gives up on its cluster.
    let mut options = ConnectOptions::new()
        .name("weirgate")
        .ping_interval(Duration::from_millis(800))
        .connection_timeout(Duration::from_secs(2))
        .reconnect_delay_callback(|attempts| Duration::from_millis(50 * attempts.min(10) as u64))
        .require_tls(cluster.nats_ca.is_some() || cluster.nats.iter().any(|url| url.scheme() == "tls"));
    if let Some(path) = &cluster.nats_ca {
        options = options.add_root_certificates(path.clone());
    }
    options = match cluster.nats_credentials() {
        Some((user, Some(password))) => options.user_and_password(user, password),
        Some((token, None)) => options.token(token),
        None => options,
    };
    let names: Vec<_> = cluster.nats.iter().map(without_secrets).collect();
    let servers = names.iter().map(|name| name.parse()).collect::<Result<Vec<ServerAddr>, _>>()?;
    let nats = options
        .connect(servers)
        .await
        .map_err(|error| anyhow!("cannot use NATS at {}: {error}", names.join(", ")))?;

    let quotas = &config.gateway.quotas;
    let needed = quotas
        .get(Quota::EventBytes)
        .max(quotas.get(Quota::StateBytes))
        .saturating_add(MESSAGE_OVERHEAD)
        .max(1 << 20);
    ensure!(nats.max_payload() as u64 >= needed, "NATS must have max_payload set to at least {needed}");
    ensure!(
        nats.server_info().jetstream,
        "NATS at {} has JetStream off; start it with -js",
        names.join(", ")
    );
    Ok(nats)
}

/// The files stay, in a folder of their own.
async fn move_in(engines: &Engines, folder: &DataFolder, config: &Config) -> Result<()> {
    let (authority, mark) = (read_authority(folder)?, folder.move_mark());
    match engines.store.document(AUTHORITY).await? {
        None => {
            tracing::info!("moving this node's data into the cluster");
            let gateway = open_gateway(folder, config).await?;
            let this_move = fastrand::u64(..).to_string();
            replace_file(&mark, this_move.as_bytes(), 0o644)?;
            let mut documents = vec![(AUTHORITY.to_owned(), authority), (MOVED_IN.to_owned(), this_move)];
            match owner_token::from_file(folder) {
                Ok(Some(token)) => documents.push((OWNER_TOKEN.to_owned(), token)),
                Err(fault) if token_from_environment().is_none() => return Err(fault),
                _ => {}
            }
            gateway
                .move_to(engines, documents)
                .await
                .map_err(with_cause)
                .context("cannot move the data into the cluster; it stays as it was")?;
        }
        Some(_) if mark.exists() && engines.store.document(MOVED_IN).await? == read_if_present(&mark)? => {}
        Some(_) => bail!(
            "{} holds a single node's data, which can move only into a new, empty database; to join without it, give another --data-dir",
            folder.0.display()
        ),
    }
    let aside = folder.0.join("before-cluster");
    std::fs::create_dir_all(&aside)?;
    // The registry goes last, so that a start that was cut short comes here again.
    for name in ["topics", "registry.sqlite-wal", "registry.sqlite-shm", "registry.sqlite"] {
        if folder.0.join(name).exists() {
            std::fs::rename(folder.0.join(name), aside.join(name))?;
        }
    }
    std::fs::remove_file(mark)?;
    tracing::info!(old_files = %aside.display(), "the data is in the cluster");
    Ok(())
}

/// The first node to start gives the cluster its CA and the owner's token.
async fn adopt_secrets(store: &Store, folder: &DataFolder) -> Result<()> {
    let authority = match store.document(AUTHORITY).await? {
        Some(authority) => authority,
        None => {
            Authority::load_or_create(folder)?;
            store.add_document(AUTHORITY, &read_authority(folder)?).await?
        }
    };
    let authority: Value = serde_json::from_str(&authority).context("the cluster's CA is damaged")?;
    for (name, mode) in [("ca.key", 0o600), ("ca.pem", 0o644)] {
        let path = folder.certificate(name);
        let pem = authority[name].as_str().unwrap_or_default();
        if folder.is_cluster_node() && read_if_present(&path)?.as_deref() != Some(pem) {
            warn_of_bad_copy(&path);
        }
        update_file(&path, pem.as_bytes(), mode)?;
    }
    if token_from_environment().is_none() {
        agree_on_owner_token(store, folder).await?;
    }
    Ok(())
}

fn read_authority(folder: &DataFolder) -> Result<String> {
    // The cluster would keep a damaged CA for good.
    check_authority(folder)?;
    let read = |name| read_text(&folder.certificate(name));
    Ok(json!({ "ca.key": read("ca.key")?, "ca.pem": read("ca.pem")? }).to_string())
}
