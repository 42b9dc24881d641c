use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use weirgate_api::Api;
use weirgate_client::Admin;
use weirgate_gateway::quota::{Limits, Quota, Setting};
use weirgate_gateway::registry::Store;
use weirgate_gateway::topics::{Disk as _, SimulatedDisk, back_up};
use weirgate_gateway::{Clock, Gateway, Lobby, Options, ProjectCounters, Storage, Visitor};

use super::Wire;
use crate::harness::*;

pub(super) const START: i64 = 1_800_000_000;
pub(super) const OWNER: &str = "the-owners-token";

const REGISTRY_FILE: &str = "registry.sqlite";

/// Its admin API and HTTP bridge are on loopback, in clear text. All of its devices share one key.
pub(super) struct Rig {
    pub(super) gateway: Arc<Gateway>,
    pub(super) clock: Clock,
    pub(super) disk: SimulatedDisk,
    pub(super) admin: Admin,
    pub(super) key: DeviceKey,
    bridge: Admin,
    folder: tempfile::TempDir,
    options: Options,
}

/// What `weirgate backup` takes of a gateway.
pub(super) struct Backup {
    topics: SimulatedDisk,
    registry: tempfile::TempDir,
}

impl Rig {
    pub(super) async fn start() -> Self {
        Self::with_quotas(&[]).await
    }

    pub(super) async fn with_quotas(changed: &[(Quota, u64)]) -> Self {
        let quotas = Limits::new(|quota| {
            let default = Limits::default().setting(quota);
            let limit = changed.iter().find(|(other, _)| *other == quota).map_or(default.limit, |it| it.1);
            Setting { limit, ..default }
        });
        Self::with_options(Options { quotas, ..Options::default() }).await
    }

    pub(super) async fn with_options(options: Options) -> Self {
        Self::on_new(SimulatedDisk::default(), options).await
    }

    pub(super) async fn on_disk_of(bytes: u64) -> Self {
        Self::on_new(SimulatedDisk::with_capacity(bytes), Options::default()).await
    }

    pub(super) async fn on_new(disk: SimulatedDisk, options: Options) -> Self {
        let key = DeviceKey::new_es256().unwrap();
        let rig = Self::open(tempfile::tempdir().unwrap(), disk, Clock::simulated(START), key, options).await;
        rig.admin.post("projects/farm/locations/local/registries", json!({ "id": "fleet" })).await.unwrap();
        rig
    }

    /// Starts again on what a power cut leaves of the topics. Nothing is closed or written first.
    pub(super) async fn after_power_cut(self) -> Self {
        let disk = self.disk.after_power_cut(1);
        self.restart_on(disk).await
    }

    pub(super) async fn restart_on(self, disk: SimulatedDisk) -> Self {
        let clock = Clock::simulated(self.unix_now());
        Self::open(self.folder, disk, clock, self.key, self.options).await
    }

    pub(super) async fn back_up(&self) -> Backup {
        let topics = SimulatedDisk::default();
        back_up(Arc::new(self.disk.clone()), |name, bytes| topics.create(name)?.write_at(bytes, 0)).unwrap();
        let registry = tempfile::tempdir().unwrap();
        Store::copy_sqlite(&self.registry(), &registry.path().join(REGISTRY_FILE)).await.unwrap();
        Backup { topics, registry }
    }

    /// Starts on a restored copy of `backup`, at the same time of day.
    pub(super) async fn restore(self, backup: &Backup) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let disk = backup.topics.after_kill();
        let storage = Storage { registry: folder.path().join(REGISTRY_FILE), topics: Arc::new(disk.clone()) };
        std::fs::copy(backup.registry.path().join(REGISTRY_FILE), &storage.registry).unwrap();
        storage.mark_restored().await.unwrap();
        Self { folder, ..self }.restart_on(disk).await
    }

    pub(super) fn registry(&self) -> PathBuf {
        self.folder.path().join(REGISTRY_FILE)
    }

    /// Of the REST and gRPC APIs.
    pub(super) fn endpoint(&self) -> String {
        self.admin.request(Method::GET, "").build().unwrap().url().origin().ascii_serialization()
    }

    /// Stops cleanly, and leaves its registry and topics in `folder`, as a data folder has them.
    pub(super) async fn close_into(self, folder: &Path) {
        self.gateway.close().await.unwrap();
        std::fs::create_dir_all(folder.join("topics")).unwrap();
        std::fs::copy(self.folder.path().join("registry.sqlite"), folder.join("registry.sqlite")).unwrap();
        for name in self.disk.list().unwrap().into_iter().filter(|name| name != "spare") {
            let file = self.disk.open(&name).unwrap();
            let mut bytes = vec![0; file.size().unwrap() as usize];
            file.read_at(&mut bytes, 0).unwrap();
            std::fs::write(folder.join("topics").join(name), bytes).unwrap();
        }
    }

    /// Starts a minute after any rig that wrote `data`.
    pub(super) async fn on_copy_of(data: &Path) -> Self {
        let (folder, disk) = (tempfile::tempdir().unwrap(), SimulatedDisk::default());
        std::fs::copy(data.join("registry.sqlite"), folder.path().join("registry.sqlite")).unwrap();
        for entry in std::fs::read_dir(data.join("topics")).unwrap().map(Result::unwrap) {
            let file = disk.create(entry.file_name().to_str().unwrap()).unwrap();
            file.write_at(&std::fs::read(entry.path()).unwrap(), 0).unwrap();
        }
        Self::open(
            folder,
            disk,
            Clock::simulated(START + 60),
            DeviceKey::new_es256().unwrap(),
            Options::default(),
        )
        .await
    }

    async fn open(
        folder: tempfile::TempDir,
        disk: SimulatedDisk,
        clock: Clock,
        key: DeviceKey,
        options: Options,
    ) -> Self {
        let storage =
            Storage { registry: folder.path().join("registry.sqlite"), topics: Arc::new(disk.clone()) };
        let gateway = Gateway::open(storage, clock.clone(), options.clone()).await.unwrap();
        gateway.set_owner_token(OWNER);
        let api = Arc::new(Api::new(gateway.clone(), Default::default()));
        let admin = listen(move |socket, visitor| {
            let api = api.clone();
            async move {
                let visitor = Arc::new(visitor);
                let service = service_fn(|request| {
                    let api = api.clone();
                    let visitor = visitor.clone();
                    async move { Ok::<_, Infallible>(api.answer(request, &visitor).await) }
                });
                let _ = auto::Builder::new(TokioExecutor::new())
                    .serve_connection(TokioIo::new(socket), service)
                    .await;
            }
        });
        let bridged = gateway.clone();
        let bridge =
            listen(move |socket, visitor| weirgate_http::serve(bridged.clone(), socket, visitor.into()));
        Self { gateway, clock, disk, admin: admin.await, bridge: bridge.await, key, folder, options }
    }

    pub(super) fn unix_now(&self) -> i64 {
        self.clock.now().unix_seconds()
    }

    pub(super) fn jwt(&self) -> String {
        self.key.jwt("farm", self.unix_now(), 86_400)
    }

    pub(super) async fn create(&self, id: &str, mut fields: Value) -> Result<Value, AdminError> {
        fields["id"] = json!(id);
        if fields["credentials"].is_null() {
            fields["credentials"] = json!([self.key.credential()]);
        }
        self.admin.post(&format!("{REGISTRY}/devices"), fields).await
    }

    /// Creates the device unless it exists, and gives its name.
    pub(super) async fn device(&self, id: &str) -> String {
        if let Err(error) = self.create(id, json!({})).await {
            assert_eq!(error.status(), "ALREADY_EXISTS", "{error}");
        }
        device_name(id)
    }

    pub(super) async fn login(&self, id: &str, version: Version) -> Login {
        Login { version, keep_alive: 0, ..Login::device(&self.device(id).await, &self.jwt()) }
    }

    pub(super) async fn connect(&self, id: &str, version: Version) -> Wire {
        Wire::sign_in(self, &self.login(id, version).await).await.unwrap()
    }

    /// The HTTP bridge, with a good token.
    pub(super) fn bridge(&self) -> Admin {
        self.bridge.with_token(&self.jwt())
    }

    pub(super) async fn post_event(&self, id: &str, payload: &[u8]) -> Result<Value, AdminError> {
        let path = format!("{}:publishEvent", device_name(id));
        self.bridge().post(&path, json!({ "binaryData": base64(payload) })).await
    }

    pub(super) async fn post_state(&self, id: &str, payload: &[u8]) -> Result<Value, AdminError> {
        let path = format!("{}:setState", device_name(id));
        self.bridge().post(&path, json!({ "state": { "binaryData": base64(payload) } })).await
    }

    pub(super) fn counters(&self) -> ProjectCounters {
        self.gateway.report(&self.gateway.operator(OWNER).unwrap(), "farm").unwrap().counters
    }

    /// How many MQTT messages have been admitted, on disk yet or not.
    pub(super) fn admitted(&self) -> u64 {
        self.counters().traffic[0].accepted
    }
}

async fn listen<Work>(serve: impl Fn(TcpStream, Visitor) -> Work + Send + 'static) -> Admin
where
    Work: Future<Output: Send> + Send + 'static,
{
    let (listener, lobby) = (TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap(), Lobby::new(1_000));
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((socket, peer)) = listener.accept().await {
            let visitor = lobby.enter(peer.ip()).await;
            tokio::spawn(serve(socket, visitor));
        }
    });
    Admin::new(&endpoint, OWNER, None).unwrap()
}
