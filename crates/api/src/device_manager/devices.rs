use google_iot::google::cloud::iot::v1 as iot;
use iot::gateway_list_options::Filter;
use weirgate_gateway::{DeviceQuery, GatewayFilter, Refusal};

use super::device_messages::{GATEWAY_TYPES, MUTABLE, ReadMask, read, write_config, write_state};
use super::{Mask, from_number, must_be_empty};
use crate::Call;
use crate::paging::{next_token, not_negative, paging};

pub(crate) async fn create(call: Call, request: iot::CreateDeviceRequest) -> Result<iot::Device, Refusal> {
    let mut device = request.device.unwrap_or_default();
    let (id, config) = (std::mem::take(&mut device.id), device.config.take().unwrap_or_default());
    must_be_empty("device.name", device.name.is_empty(), "of a create, which goes by id")?;
    must_be_empty("device.config.version", config.version == 0, "of a create, which makes version 1")?;
    let created = call.gateway.create_device(
        &call.caller,
        &request.parent,
        &id,
        read(device, &Mask::ALL)?,
        config.binary_data,
    );
    Ok(ReadMask::ALL.write(created.await?))
}

pub(crate) async fn get(call: Call, request: iot::GetDeviceRequest) -> Result<iot::Device, Refusal> {
    let mask = ReadMask::parse(request.field_mask, ReadMask::ALL)?;
    Ok(mask.write(call.gateway.device(&call.caller, &request.name, mask.detail()).await?))
}

pub(crate) async fn update(call: Call, request: iot::UpdateDeviceRequest) -> Result<iot::Device, Refusal> {
    let mut device = request.device.unwrap_or_default();
    let name = std::mem::take(&mut device.name);
    must_be_empty("device.id", device.id.is_empty(), "of an update, since it cannot change")?;
    must_be_empty("device.numId", device.num_id == 0, "of an update, since it cannot change")?;
    let patch = read(device, &Mask::of_update(request.update_mask, &MUTABLE)?)?;
    Ok(ReadMask::ALL.write(call.gateway.update_device(&call.caller, &name, patch).await?))
}

pub(crate) async fn delete(call: Call, request: iot::DeleteDeviceRequest) -> Result<(), Refusal> {
    call.gateway.delete_device(&call.caller, &request.name).await
}

pub(crate) async fn list(
    call: Call,
    request: iot::ListDevicesRequest,
) -> Result<iot::ListDevicesResponse, Refusal> {
    let mask = ReadMask::parse(request.field_mask, ReadMask::IDS)?;
    let gateways = match request.gateway_list_options.and_then(|options| options.filter) {
        Some(Filter::GatewayType(number)) => {
            from_number("gatewayListOptions.gatewayType", &GATEWAY_TYPES, number)?
                .map(GatewayFilter::IsGateway)
        }
        Some(Filter::AssociationsGatewayId(id)) if !id.is_empty() => Some(GatewayFilter::BoundTo(id)),
        Some(Filter::AssociationsDeviceId(id)) if !id.is_empty() => Some(GatewayFilter::GatewaysOf(id)),
        _ => None,
    };
    let query = DeviceQuery {
        ids: request.device_ids.into_iter().filter(|id| !id.is_empty()).collect(),
        num_ids: request.device_num_ids,
        id_prefix: String::new(),
        gateways,
        detail: mask.detail(),
        paging: paging(request.page_size, &request.page_token)?,
    };
    let page = call.gateway.devices(&call.caller, &request.parent, query).await?;
    let next_page_token = next_token(&page, |view| view.device.id.clone());
    Ok(iot::ListDevicesResponse {
        devices: page.items.into_iter().map(|view| mask.write(view)).collect(),
        next_page_token,
    })
}

pub(crate) async fn modify_config(
    call: Call,
    request: iot::ModifyCloudToDeviceConfigRequest,
) -> Result<iot::DeviceConfig, Refusal> {
    let expected = not_negative("versionToUpdate", request.version_to_update)?;
    Ok(write_config((
        call.gateway.modify_config(&call.caller, &request.name, expected, request.binary_data).await?,
        None,
    )))
}

pub(crate) async fn list_configs(
    call: Call,
    request: iot::ListDeviceConfigVersionsRequest,
) -> Result<iot::ListDeviceConfigVersionsResponse, Refusal> {
    let configs = call
        .gateway
        .configs(&call.caller, &request.name, not_negative("numVersions", request.num_versions.into())?)
        .await?;
    Ok(iot::ListDeviceConfigVersionsResponse {
        device_configs: configs.into_iter().map(write_config).collect(),
    })
}

pub(crate) async fn list_states(
    call: Call,
    request: iot::ListDeviceStatesRequest,
) -> Result<iot::ListDeviceStatesResponse, Refusal> {
    let states = call
        .gateway
        .states(&call.caller, &request.name, not_negative("numStates", request.num_states.into())?)
        .await?;
    Ok(iot::ListDeviceStatesResponse { device_states: states.into_iter().map(write_state).collect() })
}

pub(crate) async fn send_command(
    call: Call,
    request: iot::SendCommandToDeviceRequest,
) -> Result<(), Refusal> {
    tokio::select! {
        sent = call.gateway.send_command(&call.caller, &request.name, &request.subfolder, request.binary_data) => sent,
        refusal = call.interrupted() => Err(refusal),
    }
}

pub(crate) async fn bind(call: Call, request: iot::BindDeviceToGatewayRequest) -> Result<(), Refusal> {
    call.gateway.bind(&call.caller, &request.parent, &request.gateway_id, &request.device_id).await
}

pub(crate) async fn unbind(call: Call, request: iot::UnbindDeviceFromGatewayRequest) -> Result<(), Refusal> {
    call.gateway.unbind(&call.caller, &request.parent, &request.gateway_id, &request.device_id).await
}
