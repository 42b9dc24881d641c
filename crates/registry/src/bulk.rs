//! Writing devices with all that belongs to them, many at a time.

use crate::devices::{count_devices, status_row};
use crate::sql::{for_rows, json};
use crate::{Device, DeviceStatus, Error, Store};

/// A device to store, in place of any that has its `numId`.
pub struct DeviceWrite {
    /// Its config, state and status are stored where they are set.
    pub device: Device,
    /// The gateways to bind it to, beside those that it is bound to already.
    pub gateways: Vec<u64>,
    pub is_new: bool,
}

impl Store {
    /// All or none.
    pub async fn put_devices(&self, registry: u64, writes: &[DeviceWrite]) -> Result<(), Error> {
        let (mut devices, mut statuses, mut bindings) = (Vec::new(), Vec::new(), Vec::new());
        let (mut configs, mut states) = (Vec::new(), Vec::new());
        for DeviceWrite { device, gateways, .. } in writes {
            let (settings, is_gateway) = (&device.settings, device.settings.is_gateway == Some(true));
            devices.push([
                device.num_id.into(),
                registry.into(),
                (&device.id).into(),
                is_gateway.into(),
                json(settings)?,
                json(&device.metadata)?,
            ]);
            configs.extend(device.config.as_ref().map(|config| config.row(device.num_id)));
            states.extend(device.state.as_ref().map(|state| state.row(device.num_id)));
            if device.status != DeviceStatus::default() {
                statuses.push(status_row(device.num_id, &device.status)?);
            }
            bindings
                .extend(gateways.iter().map(|&it| [it.into(), (&device.id).into(), device.num_id.into()]));
        }
        let put_rows = "INSERT INTO devices {rows} ON CONFLICT (num_id) DO UPDATE
                           SET is_gateway = excluded.is_gateway, settings = excluded.settings, metadata = excluded.metadata";
        let put_configs = "INSERT INTO configs {rows}
                           ON CONFLICT (device, number) DO UPDATE SET time = excluded.time, data = excluded.data";
        let mut transaction = self.begin().await?;
        for_rows(&mut transaction, put_rows, &devices).await?;
        for_rows(&mut transaction, put_configs, &configs).await?;
        for_rows(&mut transaction, "INSERT INTO states {rows} ON CONFLICT DO NOTHING", &states).await?;
        for_rows(&mut transaction, "INSERT INTO statuses {rows} ON CONFLICT DO NOTHING", &statuses).await?;
        for_rows(&mut transaction, "INSERT INTO bindings {rows} ON CONFLICT DO NOTHING", &bindings).await?;
        let added = writes.iter().filter(|write| write.is_new).count();
        count_devices(registry, added as i64).run(&mut *transaction).await?;
        Ok(transaction.commit().await?)
    }
}
