//! The fields of Google's messages.

use google_iam::google::iam::v1 as iam;
use google_iot::google::cloud::iot::v1 as iot;
use google_pubsub::google::pubsub::v1 as pubsub;

use super::message;

message!(google_rpc::google::rpc::Status { code, message });

message!(iot::DeviceRegistry {
    id, name, event_notification_configs, state_notification_config, mqtt_config, http_config,
    log_level as iot::LogLevel, credentials,
});
message!(iot::MqttConfig { mqtt_enabled_state as iot::MqttState });
message!(iot::HttpConfig { http_enabled_state as iot::HttpState });
message!(iot::EventNotificationConfig { subfolder_matches, pubsub_topic_name });
message!(iot::StateNotificationConfig { pubsub_topic_name });
message!(iot::RegistryCredential {} one_of credential: iot::registry_credential::Credential {
    public_key_certificate => PublicKeyCertificate
});
message!(iot::PublicKeyCertificate { format as iot::PublicKeyCertificateFormat, certificate, x509_details });
message!(iot::X509CertificateDetails {
    issuer,
    subject,
    start_time,
    expiry_time,
    signature_algorithm,
    public_key_type
});
message!(iot::Device {
    id, name, num_id, credentials, last_heartbeat_time, last_event_time, last_state_time, last_config_ack_time,
    last_config_send_time, blocked, last_error_time, last_error_status, config, state, log_level as iot::LogLevel,
    metadata, gateway_config,
});
message!(iot::DeviceCredential { expiration_time } one_of credential: iot::device_credential::Credential {
    public_key => PublicKey
});
message!(iot::PublicKeyCredential { format as iot::PublicKeyFormat, key });
message!(iot::GatewayConfig {
    gateway_type as iot::GatewayType, gateway_auth_method as iot::GatewayAuthMethod, last_accessed_gateway_id,
    last_accessed_gateway_time,
});
message!(iot::DeviceConfig { version, cloud_update_time, device_ack_time, binary_data });
message!(iot::DeviceState { update_time, binary_data });
message!(iot::GatewayListOptions {} one_of filter: iot::gateway_list_options::Filter {
    gateway_type => GatewayType as iot::GatewayType,
    associations_gateway_id => AssociationsGatewayId,
    associations_device_id => AssociationsDeviceId
});

message!(iot::CreateDeviceRegistryRequest { parent, device_registry });
message!(iot::GetDeviceRegistryRequest { name });
message!(iot::UpdateDeviceRegistryRequest { device_registry, update_mask });
message!(iot::DeleteDeviceRegistryRequest { name });
message!(iot::ListDeviceRegistriesRequest { parent, page_size, page_token });
message!(iot::ListDeviceRegistriesResponse { device_registries, next_page_token });
message!(iot::CreateDeviceRequest { parent, device });
message!(iot::GetDeviceRequest { name, field_mask });
message!(iot::UpdateDeviceRequest { device, update_mask });
message!(iot::DeleteDeviceRequest { name });
message!(iot::ListDevicesRequest {
    parent,
    device_num_ids,
    device_ids,
    field_mask,
    gateway_list_options,
    page_size,
    page_token
});
message!(iot::ListDevicesResponse { devices, next_page_token });
message!(iot::ModifyCloudToDeviceConfigRequest { name, version_to_update, binary_data });
message!(iot::ListDeviceConfigVersionsRequest { name, num_versions });
message!(iot::ListDeviceConfigVersionsResponse { device_configs });
message!(iot::ListDeviceStatesRequest { name, num_states });
message!(iot::ListDeviceStatesResponse { device_states });
message!(iot::SendCommandToDeviceRequest { name, binary_data, subfolder });
message!(iot::BindDeviceToGatewayRequest { parent, gateway_id, device_id });
message!(iot::UnbindDeviceFromGatewayRequest { parent, gateway_id, device_id });

message!(iam::Policy { version, bindings, etag } lacking { audit_configs });
message!(iam::Binding { role, members } lacking { condition });
message!(iam::GetPolicyOptions { requested_policy_version });
message!(iam::GetIamPolicyRequest { resource, options });
message!(iam::SetIamPolicyRequest { resource, policy, update_mask });
message!(iam::TestIamPermissionsRequest { resource, permissions });
message!(iam::TestIamPermissionsResponse { permissions });

message!(pubsub::Topic {
    name, labels, kms_key_name, satisfies_pzs, message_retention_duration, state as pubsub::topic::State, tags,
} lacking { message_storage_policy, schema_settings, ingestion_data_source_settings, message_transforms });
message!(pubsub::Subscription {
    name, topic, push_config, ack_deadline_seconds, retain_acked_messages, message_retention_duration, labels,
    enable_message_ordering, expiration_policy, filter, detached, enable_exactly_once_delivery,
    topic_message_retention_duration, state as pubsub::subscription::State, tags,
} lacking {
    bigquery_config, cloud_storage_config, bigtable_config, dead_letter_policy, retry_policy,
    analytics_hub_subscription_info, message_transforms
});
message!(pubsub::ExpirationPolicy { ttl });
message!(pubsub::PushConfig { push_endpoint, attributes } one_of wrapper: pubsub::push_config::Wrapper {
    pubsub_wrapper => PubsubWrapper,
    no_wrapper => NoWrapper
} lacking { oidc_token });
message!(pubsub::push_config::PubsubWrapper {});
message!(pubsub::push_config::NoWrapper { write_metadata });
message!(pubsub::PubsubMessage { data, attributes, message_id, publish_time });
message!(pubsub::ReceivedMessage { ack_id, message });

message!(pubsub::GetTopicRequest { topic });
message!(pubsub::ListTopicsRequest { project, page_size, page_token });
message!(pubsub::ListTopicsResponse { topics, next_page_token });
message!(pubsub::ListTopicSubscriptionsRequest { topic, page_size, page_token });
message!(pubsub::ListTopicSubscriptionsResponse { subscriptions, next_page_token });
message!(pubsub::DeleteTopicRequest { topic });
message!(pubsub::GetSubscriptionRequest { subscription });
message!(pubsub::ListSubscriptionsRequest { project, page_size, page_token });
message!(pubsub::ListSubscriptionsResponse { subscriptions, next_page_token });
message!(pubsub::DeleteSubscriptionRequest { subscription });
message!(pubsub::ModifyPushConfigRequest { subscription, push_config });
message!(pubsub::PullRequest { subscription, return_immediately, max_messages });
message!(pubsub::PullResponse { received_messages });
message!(pubsub::AcknowledgeRequest { subscription, ack_ids });
message!(pubsub::ModifyAckDeadlineRequest { subscription, ack_ids, ack_deadline_seconds });
message!(pubsub::SeekRequest { subscription } one_of target: pubsub::seek_request::Target {
    time => Time,
    snapshot => Snapshot
});
