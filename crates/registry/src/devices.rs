//! Devices, their bindings to gateways, and their status.

use std::collections::HashMap;

use futures_util::TryStreamExt as _;
use sqlx::Row as _;
use sqlx::any::AnyRow;

use crate::history::read_version;
use crate::sql::{Parameter, Statement, chunks, for_rows, from_json, json, unsigned};
use crate::{Device, DeviceStatus, Error, Lock, NodeId, Store};

/// A page ends early once it holds this much, which keeps a reply under gRPC's usual 4 MB.
const PAGE_BYTES: usize = 3 << 20;

/// Which parts of a device to fetch, besides its two ids.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Detail {
    pub settings: bool,
    pub metadata: bool,
    pub status: bool,
    pub config: bool,
    pub state: bool,
}

/// Every part that is set must hold.
#[derive(Clone, Debug, Default)]
pub struct DeviceFilter {
    /// With `num_ids`: the device is in either list. Two empty lists mean any device.
    pub ids: Vec<String>,
    pub num_ids: Vec<u64>,
    pub id_prefix: String,
    pub is_gateway: Option<bool>,
    pub bound_to_gateway: Option<u64>,
    pub gateways_of_device: Option<u64>,
}

#[derive(Clone, Debug, Default)]
pub struct Page<T> {
    pub items: Vec<T>,
    pub has_more: bool,
}

impl Detail {
    pub const ALL: Self = Self { settings: true, metadata: true, status: true, config: true, state: true };

    /// What follows `SELECT`, for the devices `d` that `source` yields.
    fn columns_from(self, source: &str) -> String {
        let mut joins = String::new();
        let mut columns = String::from("d.num_id, d.id");
        for (wanted, column) in [(self.settings, ", d.settings"), (self.metadata, ", d.metadata")] {
            columns += if wanted { column } else { "" };
        }
        if self.status {
            columns += ", COALESCE(s.status, '{}')";
            joins += " LEFT JOIN statuses AS s ON s.device = d.num_id";
        }
        for (_, table) in
            [(self.config, "configs"), (self.state, "states")].into_iter().filter(|(wanted, _)| *wanted)
        {
            columns += &format!(", {table}.number, {table}.time, {table}.data");
            joins += &format!(
                " LEFT JOIN {table} ON {table}.device = d.num_id
                  AND {table}.number = (SELECT MAX(number) FROM {table} WHERE device = d.num_id)"
            );
        }
        format!("{columns} FROM {source}{joins}")
    }

    fn read(self, row: &AnyRow) -> Result<Device, Error> {
        let mut device = Device { num_id: unsigned(row, 0)?, id: row.try_get(1)?, ..Device::default() };
        let mut next = 2;
        let mut take = |wanted: bool, width| wanted.then(|| (next, next += width).0);
        if let Some(column) = take(self.settings, 1) {
            device.settings = from_json(row, column)?;
        }
        if let Some(column) = take(self.metadata, 1) {
            device.metadata = from_json(row, column)?;
        }
        if let Some(column) = take(self.status, 1) {
            device.status = from_json(row, column)?;
        }
        for (wanted, version) in [(self.config, &mut device.config), (self.state, &mut device.state)] {
            if let Some(column) = take(wanted, 3) {
                *version = read_version(row, column)?;
            }
        }
        Ok(device)
    }
}

fn rough_size(device: &Device) -> usize {
    let metadata: usize = device.metadata.iter().map(|(key, value)| key.len() + value.len() + 8).sum();
    let keys: usize = device.settings.credentials.iter().map(|credential| credential.pem.len()).sum();
    let data: usize = device.config.iter().chain(&device.state).map(|version| version.data.len()).sum();
    512 + metadata + keys + data
}

/// Ids start with a letter, so digits can only be a `numId`.
fn matching(key: &str) -> (&'static str, Parameter) {
    match key.parse::<u64>() {
        Ok(num_id) if key.starts_with(|first: char| first.is_ascii_digit()) => ("d.num_id", num_id.into()),
        _ => ("d.id", key.into()),
    }
}

impl Store {
    /// `key` is the device's id or its `numId`.
    pub async fn device(&self, registry: u64, key: &str, detail: Detail) -> Result<Option<Device>, Error> {
        let (column, key) = matching(key);
        let text =
            format!("SELECT {} WHERE d.registry = $1 AND {column} = $2", detail.columns_from("devices AS d"));
        Ok(Statement::new(text)
            .with(registry)
            .with(key)
            .map(&self.readers, |row| detail.read(row))
            .await?
            .pop())
    }

    /// What a sign-in needs, in one round trip: settings, status, and the gateways that it is bound to.
    pub async fn device_with_gateways(
        &self,
        registry: u64,
        key: &str,
    ) -> Result<Option<(Device, Vec<u64>)>, Error> {
        let (detail, (column, key)) =
            (Detail { settings: true, status: true, ..Detail::default() }, matching(key));
        let columns = detail.columns_from("devices AS d LEFT JOIN bindings AS b ON b.device = d.num_id");
        let text = format!(
            "SELECT {} WHERE d.registry = $1 AND {column} = $2",
            columns.replacen(" FROM", ", b.gateway FROM", 1)
        );
        let rows = Statement::new(text).with(registry).with(key).rows(&self.readers).await?;
        let Some(first) = rows.first() else { return Ok(None) };
        let gateways: Vec<Option<i64>> = rows.iter().map(|row| row.try_get(4)).collect::<Result<_, _>>()?;
        Ok(Some((
            detail.read(first)?,
            gateways.into_iter().flatten().map(|gateway| gateway as u64).collect(),
        )))
    }

    /// Up to `limit` devices in order of id, starting after the id `after`.
    pub async fn devices(
        &self,
        registry: u64,
        filter: &DeviceFilter,
        detail: Detail,
        after: &str,
        limit: usize,
    ) -> Result<Page<Device>, Error> {
        // SQLite takes a CROSS JOIN for the order in which to search.
        let bound = "bindings AS b CROSS JOIN devices AS d";
        let (source, link, order) = match (filter.bound_to_gateway, filter.gateways_of_device) {
            (Some(gateway), _) => {
                (bound, format!(" AND d.num_id = b.device AND b.gateway = {gateway}"), "b.device_id")
            }
            (_, Some(device)) => {
                (bound, format!(" AND d.num_id = b.gateway AND b.device = {device}"), "d.id")
            }
            _ => ("devices AS d", String::new(), "d.id"),
        };
        let mut text = format!("SELECT {} WHERE d.registry = $1{link}", detail.columns_from(source));
        if let Some(is_gateway) = filter.is_gateway {
            text += &format!(" AND d.is_gateway = {}", u8::from(is_gateway));
        }

        let prefix = filter.id_prefix.as_str();
        let mut statements = Vec::new();
        if filter.ids.is_empty() && filter.num_ids.is_empty() {
            let from = if after < prefix { ">=" } else { ">" };
            let text = format!("{text} AND {order} {from} $2 AND {order} < $3 ORDER BY {order} LIMIT $4");
            let bounded =
                Statement::new(text).with(registry).with(after.max(prefix)).with(&format!("{prefix}\u{7f}"));
            statements.push(bounded.with(limit as u64 + 1));
        } else {
            let mut ids = self.ids_of(registry, &filter.num_ids).await?;
            ids.extend_from_slice(&filter.ids);
            ids.retain(|id| id.as_str() > after && id.starts_with(prefix));
            ids.sort_unstable();
            ids.dedup();
            let text = format!("{text} AND {order} IN ({{rows}}) ORDER BY {order}");
            let rows: Vec<_> = ids.iter().map(|id| [id.into()]).collect();
            statements
                .extend(chunks(&rows).map(|chunk| Statement::new(&text).with(registry).with_rows(chunk)));
        }

        let (mut page, mut bytes) = (Page::default(), 0);
        for statement in statements {
            let mut rows = statement.query().fetch(&self.readers);
            while let Some(row) = rows.try_next().await? {
                if page.items.len() == limit || bytes >= PAGE_BYTES {
                    return Ok(Page { has_more: true, ..page });
                }
                let device = detail.read(&row)?;
                bytes += rough_size(&device);
                page.items.push(device);
            }
        }
        Ok(page)
    }

    /// Which of `num_ids` are taken: the `numId`, its registry and its id.
    pub async fn owners_of(&self, num_ids: &[u64]) -> Result<Vec<(u64, u64, String)>, Error> {
        let (rows, mut found): (Vec<_>, _) =
            (num_ids.iter().map(|&num_id| [num_id.into()]).collect(), Vec::new());
        for chunk in chunks(&rows) {
            let statement =
                Statement::new("SELECT num_id, registry, id FROM devices WHERE num_id IN ({rows})");
            let read = |row: &AnyRow| Ok((unsigned(row, 0)?, unsigned(row, 1)?, row.try_get(2)?));
            found.extend(statement.with_rows(chunk).map(&self.readers, read).await?);
        }
        Ok(found)
    }

    async fn ids_of(&self, registry: u64, num_ids: &[u64]) -> Result<Vec<String>, Error> {
        let owners = self.owners_of(num_ids).await?;
        Ok(owners.into_iter().filter(|(_, owner, _)| *owner == registry).map(|(.., id)| id).collect())
    }

    /// Stores the device's settings and metadata.
    pub async fn update_device(&self, device: &Device) -> Result<(), Error> {
        let statement = Statement::new("UPDATE devices SET settings = $2, metadata = $3 WHERE num_id = $1");
        statement
            .with(device.num_id)
            .with(json(&device.settings)?)
            .with(json(&device.metadata)?)
            .run(&self.writer)
            .await
    }

    /// Its configs, states, status and the activity in `histories` go with it.
    /// Its name and config `version` are kept, so that a new device of that name can go on after it.
    pub async fn delete_device(
        &self,
        registry: u64,
        num_id: u64,
        histories: &[i64],
        (name, version): (&str, u64),
    ) -> Result<(), Error> {
        let mut transaction = self.begin().await?;
        let text = "INSERT INTO deleted_devices VALUES ($1, $2) ON CONFLICT (name) DO UPDATE
            SET config_version = $2 WHERE deleted_devices.config_version < $2";
        Statement::new(text).with(name).with(version).run(&mut *transaction).await?;
        Statement::new("DELETE FROM devices WHERE num_id = $1").with(num_id).run(&mut *transaction).await?;
        let histories: Vec<_> = histories.iter().map(|&history| [history.into()]).collect();
        for_rows(&mut transaction, "DELETE FROM activity WHERE history IN ({rows})", &histories).await?;
        count_devices(registry, -1).run(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }

    pub async fn bind(&self, gateway: u64, device: u64, device_id: &str) -> Result<(), Error> {
        let statement = Statement::new("INSERT INTO bindings VALUES ($1, $2, $3) ON CONFLICT DO NOTHING");
        statement.with(gateway).with(device_id).with(device).run(&self.writer).await
    }

    pub async fn unbind(&self, gateway: u64, device: u64) -> Result<(), Error> {
        let statement = Statement::new("DELETE FROM bindings WHERE gateway = $1 AND device = $2");
        statement.with(gateway).with(device).run(&self.writer).await
    }

    pub async fn count_bound_devices(&self, gateway: u64) -> Result<u64, Error> {
        let statement = Statement::new("SELECT COUNT(*) FROM bindings WHERE gateway = $1").with(gateway);
        Ok(statement.map(&self.readers, |row| unsigned(row, 0)).await?.pop().unwrap_or_default())
    }

    /// Skips the devices that have been deleted since. What another node has seen later is kept.
    pub async fn put_statuses(&self, statuses: &[(u64, DeviceStatus)]) -> Result<(), Error> {
        let mut transaction = self.begin_alone(Lock::Statuses).await?;
        let mut statuses: HashMap<_, _> = statuses.iter().cloned().collect();
        let others: Vec<_> = statuses.keys().filter(|_| self.is_shared).map(|&it| [it.into()]).collect();
        for chunk in chunks(&others) {
            let statement = Statement::new("SELECT device, status FROM statuses WHERE device IN ({rows})");
            let read = |row: &AnyRow| Ok((unsigned(row, 0)?, from_json(row, 1)?));
            for (num_id, stored) in statement.with_rows(chunk).map(&mut *transaction, read).await? {
                statuses.entry(num_id).or_default().absorb(stored);
            }
        }
        let rows: Vec<_> =
            statuses.iter().map(|(num_id, status)| status_row(*num_id, status)).collect::<Result<_, _>>()?;
        let text = "INSERT INTO statuses SELECT given.* FROM ({rows}) AS given
                    WHERE EXISTS (SELECT 1 FROM devices WHERE num_id = given.column1)
                    ON CONFLICT (device) DO UPDATE SET online = excluded.online, status = excluded.status";
        for_rows(&mut transaction, text, &rows).await?;
        Ok(transaction.commit().await?)
    }

    /// Some of the devices whose stored status says that they are online at `node`, each with its registry.
    pub async fn devices_stored_as_online(
        &self,
        node: Option<NodeId>,
        limit: u64,
    ) -> Result<Vec<(u64, Device)>, Error> {
        let detail = Detail { status: true, ..Detail::default() };
        let text = format!(
            "SELECT d.num_id, d.id, s.status, d.registry FROM statuses AS s CROSS JOIN devices AS d
            WHERE d.num_id = s.device AND s.online = {} LIMIT $1",
            online_at(node)
        );
        Statement::new(text)
            .with(limit)
            .map(&self.readers, |row| Ok((unsigned(row, 3)?, detail.read(row)?)))
            .await
    }
}

/// What the column `online` holds while a session lasts.
fn online_at(node: Option<NodeId>) -> u64 {
    node.map_or(1, |node| node.get().into())
}

pub(crate) fn status_row(num_id: u64, status: &DeviceStatus) -> Result<[Parameter; 3], Error> {
    let online = if status.is_online() { online_at(status.node) } else { 0 };
    Ok([num_id.into(), online.into(), json(status)?])
}

pub(crate) fn count_devices(registry: u64, change: i64) -> Statement {
    Statement::new("UPDATE registries SET devices = devices + $2 WHERE number = $1")
        .with(registry)
        .with(change)
}
