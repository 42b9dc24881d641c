"""Calls every method of the device manager with Google's library. Arguments: transport, endpoint."""

import os
import sys
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from google.api_core import exceptions
from google.cloud import iot_v1
from google.oauth2.credentials import Credentials

transport, endpoint = sys.argv[1:]
client = iot_v1.DeviceManagerClient(
    transport=transport,
    credentials=Credentials(token=os.environ["WEIRGATE_TOKEN"]),
    client_options={"api_endpoint": endpoint},
)
called = set()


def call(method, **request):
    called.add(method)
    return getattr(client, method)(request=request)


def assert_refused(status, method, **request):
    try:
        call(method, **request)
    except exceptions.GoogleAPICallError as error:
        assert error.code == status, error
        return error
    raise AssertionError(f"{method} was not refused")


def ids(**request):
    return [device.id for device in call("list_devices", parent=registry.name, **request)]


private_key = serialization.load_pem_private_key(Path("listener.pem").read_bytes(), None)
pem = private_key.public_key().public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
location = "projects/farm/locations/europe-west1"
routes = [{"pubsub_topic_name": "projects/farm/topics/readings"}]

registry = call(
    "create_device_registry", parent=location, device_registry={"id": "orchard", "event_notification_configs": routes}
)
assert call("get_device_registry", name=registry.name) == registry
assert list(call("list_device_registries", parent=location)) == [registry]
change = {"name": registry.name, "log_level": "DEBUG", "http_config": {"http_enabled_state": "HTTP_DISABLED"}}
registry = call("update_device_registry", device_registry=change, update_mask={"paths": ["log_level", "http_config"]})
assert registry.log_level == iot_v1.LogLevel.DEBUG
assert registry.http_config.http_enabled_state == iot_v1.HttpState.HTTP_DISABLED

key = {"public_key": {"format": "ES256_PEM", "key": pem.decode()}}
pump = call("create_device", parent=registry.name, device={"id": "pump+1%", "credentials": [key], "metadata": {"a": "é"}})
relay = {"gateway_type": "GATEWAY", "gateway_auth_method": "ASSOCIATION_ONLY"}
hub = call("create_device", parent=registry.name, device={"id": "hub", "gateway_config": relay})
assert pump.name == f"{registry.name}/devices/{pump.num_id}" and pump.config.version == 1
assert call("get_device", name=f"{registry.name}/devices/pump+1%") == pump
assert not call("get_device", name=pump.name, field_mask={"paths": ["last_event_time"]}).credentials
assert_refused(409, "create_device", parent=registry.name, device={"id": "hub"})

changed = call("get_device", name=pump.name)
changed.id, changed.num_id, changed.blocked = "", 0, True
assert call("update_device", device=changed, update_mask={"paths": ["blocked", "credentials"]}).blocked
assert not call("update_device", device={"name": pump.name}, update_mask={"paths": ["blocked"]}).blocked

assert call("modify_cloud_to_device_config", name=pump.name, binary_data=b"\xff\xfe", version_to_update=1).version == 2
assert_refused(400, "modify_cloud_to_device_config", name=pump.name, version_to_update=1)
configs = call("list_device_config_versions", name=pump.name).device_configs
assert [(config.version, config.binary_data) for config in configs] == [(2, b"\xff\xfe"), (1, b"")]

listener = "projects/farm/locations/local/registries/fleet/devices/listener"
assert call("list_device_states", name=listener, num_states=1).device_states[0].binary_data == b"idle"
call("send_command_to_device", name=listener, binary_data=b"open", subfolder="valve")
assert "not subscribed to the commands topic" in assert_refused(400, "send_command_to_device", name=pump.name).message

call("bind_device_to_gateway", parent=registry.name, gateway_id="hub", device_id=str(pump.num_id))
assert ids(page_size=1) == ["hub", "pump+1%"]
assert ids(device_ids=["pump+1%"], device_num_ids=[hub.num_id]) == ["hub", "pump+1%"]
assert ids(gateway_list_options={"gateway_type": "GATEWAY"}) == ["hub"]
assert ids(gateway_list_options={"associations_gateway_id": "hub"}) == ["pump+1%"]
call("unbind_device_from_gateway", parent=registry.name, gateway_id="hub", device_id="pump+1%")
assert ids(gateway_list_options={"associations_gateway_id": "hub"}) == []

policy = call("get_iam_policy", resource=registry.name)
policy.bindings.add(role="roles/cloudiot.viewer", members=["serviceAccount:bot"])
assert call("set_iam_policy", resource=registry.name, policy=policy).bindings == policy.bindings
asked = ["cloudiot.devices.get", "cloudiot.devices.paint"]
assert call("test_iam_permissions", resource=registry.name, permissions=asked).permissions == asked[:1]

for device in [pump, hub]:
    call("delete_device", name=device.name)
call("delete_device_registry", name=registry.name)
assert_refused(404, "get_device_registry", name=registry.name)
print(f"{len(called)} methods")
