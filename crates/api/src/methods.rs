//! Every method, its gRPC name and its REST route.

use std::collections::HashMap;

use bytes::Bytes;
use futures_util::FutureExt as _;
use futures_util::future::BoxFuture;
use prost::Message;
use serde_json::Value;
use weirgate_gateway::Refusal;

use crate::device_manager::{devices, iam, import, registries};
use crate::json::Json;
use crate::pubsub::{pull, resources};
use crate::{Call, limits, operations};

pub(crate) type Handler<T> = Box<dyn Fn(Call, T) -> BoxFuture<'static, Result<T, Refusal>> + Send + Sync>;

#[derive(Default)]
pub(crate) struct Methods {
    /// By path, on encoded messages.
    pub(crate) grpc: HashMap<String, Handler<Bytes>>,
    pub(crate) rest: Vec<(Route, Handler<Value>)>,
}

/// Parsed from `VERB {field=pattern}suffix body`, as in Google's HTTP annotations. The body is the
/// whole request unless it names a field.
pub(crate) struct Route {
    pub(crate) verb: String,
    pub(crate) field: String,
    pub(crate) pattern: String,
    pub(crate) suffix: String,
    pub(crate) body: String,
}

/// These wait, and are dropped with their request. Every other method is run to its end, so that a
/// client who hangs up cannot stop a write halfway.
const WAITING: [&str; 2] = ["Pull", "SendCommandToDevice"];

impl Methods {
    pub(crate) fn all() -> Self {
        let mut methods = Self::default();
        methods.add_device_manager();
        methods.add_pubsub();
        methods.add_our_own();
        methods
    }

    #[rustfmt::skip]
    fn add_device_manager(&mut self) {
        let service = "google.cloud.iot.v1.DeviceManager";
        self.both(service, "CreateDeviceRegistry", "POST {parent=LOCATION}/registries device_registry", registries::create);
        self.both(service, "GetDeviceRegistry", "GET {name=REGISTRY}", registries::get);
        self.both(service, "UpdateDeviceRegistry", "PATCH {device_registry.name=REGISTRY} device_registry", registries::update);
        self.both(service, "DeleteDeviceRegistry", "DELETE {name=REGISTRY}", registries::delete);
        self.both(service, "ListDeviceRegistries", "GET {parent=LOCATION}/registries", registries::list);
        self.both(service, "CreateDevice", "POST {parent=REGISTRY}/devices device", devices::create);
        self.both(service, "GetDevice", "GET {name=DEVICE}", devices::get);
        self.both(service, "UpdateDevice", "PATCH {device.name=DEVICE} device", devices::update);
        self.both(service, "DeleteDevice", "DELETE {name=DEVICE}", devices::delete);
        self.both(service, "ListDevices", "GET {parent=REGISTRY}/devices", devices::list);
        self.both(service, "ModifyCloudToDeviceConfig", "POST {name=DEVICE}:modifyCloudToDeviceConfig", devices::modify_config);
        self.both(service, "ListDeviceConfigVersions", "GET {name=DEVICE}/configVersions", devices::list_configs);
        self.both(service, "ListDeviceStates", "GET {name=DEVICE}/states", devices::list_states);
        self.both(service, "SendCommandToDevice", "POST {name=DEVICE}:sendCommandToDevice", devices::send_command);
        self.both(service, "BindDeviceToGateway", "POST {parent=REGISTRY}:bindDeviceToGateway", devices::bind);
        self.both(service, "UnbindDeviceFromGateway", "POST {parent=REGISTRY}:unbindDeviceFromGateway", devices::unbind);
        self.both(service, "GetIamPolicy", "POST {resource=REGISTRY}:getIamPolicy", iam::get);
        self.both(service, "SetIamPolicy", "POST {resource=REGISTRY}:setIamPolicy", iam::set);
        self.both(service, "TestIamPermissions", "POST {resource=REGISTRY}:testIamPermissions", iam::test);
    }

    #[rustfmt::skip]
    fn add_pubsub(&mut self) {
        let service = "google.pubsub.v1.Publisher";
        self.both(service, "CreateTopic", "PUT {name=TOPIC}", resources::create_topic);
        self.both(service, "GetTopic", "GET {topic=TOPIC}", resources::get_topic);
        self.both(service, "ListTopics", "GET {project=PROJECT}/topics", resources::list_topics);
        self.both(service, "ListTopicSubscriptions", "GET {topic=TOPIC}/subscriptions", resources::list_topic_subscriptions);
        self.both(service, "DeleteTopic", "DELETE {topic=TOPIC}", resources::delete_topic);
        let service = "google.pubsub.v1.Subscriber";
        self.both(service, "CreateSubscription", "PUT {name=SUBSCRIPTION}", resources::create_subscription);
        self.both(service, "GetSubscription", "GET {subscription=SUBSCRIPTION}", resources::get_subscription);
        self.both(service, "ListSubscriptions", "GET {project=PROJECT}/subscriptions", resources::list_subscriptions);
        self.both(service, "DeleteSubscription", "DELETE {subscription=SUBSCRIPTION}", resources::delete_subscription);
        self.both(service, "ModifyPushConfig", "POST {subscription=SUBSCRIPTION}:modifyPushConfig", resources::modify_push_config);
        self.both(service, "Pull", "POST {subscription=SUBSCRIPTION}:pull", pull::pull);
        self.both(service, "Acknowledge", "POST {subscription=SUBSCRIPTION}:acknowledge", pull::acknowledge);
        self.both(service, "ModifyAckDeadline", "POST {subscription=SUBSCRIPTION}:modifyAckDeadline", pull::modify_ack_deadline);
        self.both(service, "Seek", "POST {subscription=SUBSCRIPTION}:seek", pull::seek);

        // gRPC names what it lacks by its path.
        for (route, name) in [
            ("POST {name=TOPIC}:publish", "Publish"),
            ("PATCH {name=TOPIC}", "UpdateTopic"),
            ("PATCH {name=SUBSCRIPTION}", "UpdateSubscription"),
            ("POST {name=SUBSCRIPTION}:detach", "DetachSubscription"),
            ("GET {name=TOPIC}/snapshots", "ListTopicSnapshots"),
            ("GET {name=PROJECT}/snapshots", "ListSnapshots"),
            ("* {name=PROJECT/snapshots/*}", "Snapshots"),
            ("* {name=PROJECT}/schemas", "Schemas"),
            ("* {name=PROJECT/schemas/*}", "Schemas"),
            ("* {name=PROJECT/*/*}:getIamPolicy", "GetIamPolicy on a topic or subscription"),
            ("* {name=PROJECT/*/*}:setIamPolicy", "SetIamPolicy on a topic or subscription"),
            ("* {name=PROJECT/*/*}:testIamPermissions", "TestIamPermissions on a topic or subscription"),
        ] {
            self.rest(route, move |_, _: Value| async move { Err::<(), _>(Refusal::Unimplemented(name.into())) });
        }
    }

    fn add_our_own(&mut self) {
        self.rest("GET {name=PROJECT}/quotas", limits::list_quotas);
        self.rest("GET {name=PROJECT/quotas/*}", limits::get_quota);
        self.rest("PATCH {name=PROJECT/quotas/*}", limits::update_quota);
        self.rest("GET {name=PROJECT}/quotaRequests", limits::list_requests);
        self.rest("POST {name=PROJECT}/quotaRequests", limits::request_increase);
        self.rest("POST {name=PROJECT/quotaRequests/*}:grant", |call, request| {
            limits::decide(call, request, true)
        });
        self.rest("POST {name=PROJECT/quotaRequests/*}:decline", |call, request| {
            limits::decide(call, request, false)
        });
        self.rest("GET {name=PROJECT}/limits", limits::list_limits);
        self.rest("POST {name=PROJECT}/limits", limits::create_limit);
        self.rest("GET {name=PROJECT/limits/*}", limits::get_limit);
        self.rest("PATCH {name=PROJECT/limits/*}", limits::update_limit);
        self.rest("DELETE {name=PROJECT/limits/*}", limits::delete_limit);
        self.rest("POST {name=PROJECT}:checkLimits", limits::check_limits);
        self.rest("GET {name=PROJECT}/settings", limits::get_settings);
        self.rest("PATCH {name=PROJECT}/settings", limits::update_settings);

        self.rest("GET {name=gateway}", operations::get_entrance);
        self.rest("GET {name=projects}", operations::list_projects);
        self.rest("GET {name=PROJECT}/tokens", operations::list_tokens);
        self.rest("POST {parent=PROJECT}/tokens", operations::create_token);
        self.rest("DELETE {name=PROJECT/tokens/*}", operations::revoke_token);
        self.rest("GET {name=PROJECT}/activity", operations::list_activity);
        self.rest("GET {name=PROJECT}/usage", operations::get_usage);
        self.rest("GET {name=PROJECT}/topConsumers", operations::top_consumers);
        self.rest("POST {name=REGISTRY}:import", import::import);
        self.rest("GET {name=DEVICE}/connection", operations::get_connection);
        self.rest("GET {name=REGISTRY}/presenceConfig", operations::get_presence_config);
        self.rest("PATCH {name=REGISTRY}/presenceConfig", operations::update_presence_config);
        self.rest("GET {name=SUBSCRIPTION}/backlog", operations::get_backlog);
        self.rest("GET {name=TOPIC}/storage", operations::get_storage);
    }

    fn both<Request, Reply, Work>(
        &mut self,
        service: &str,
        name: &str,
        route: &str,
        method: fn(Call, Request) -> Work,
    ) where
        Request: Message + Json + Default + 'static,
        Reply: Message + Json + 'static,
        Work: Future<Output = Result<Reply, Refusal>> + Send + 'static,
    {
        let may_be_dropped = WAITING.contains(&name);
        let handler = move |call, encoded: Bytes| {
            let work = async move {
                let request = Request::decode(encoded).map_err(|error| {
                    Refusal::invalid("The request", format_args!("is not valid protobuf: {error}"))
                })?;
                Ok(method(call, request).await?.encode_to_vec().into())
            };
            run(work.boxed(), may_be_dropped)
        };
        self.grpc.insert(format!("/{service}/{name}"), Box::new(handler));
        self.add_route(route, method, may_be_dropped);
    }

    fn rest<Request, Reply, Work>(
        &mut self,
        route: &str,
        method: impl Fn(Call, Request) -> Work + Copy + Send + Sync + 'static,
    ) where
        Request: Json + Send,
        Reply: Json,
        Work: Future<Output = Result<Reply, Refusal>> + Send,
    {
        self.add_route(route, method, false);
    }

    fn add_route<Request, Reply, Work>(
        &mut self,
        route: &str,
        method: impl Fn(Call, Request) -> Work + Copy + Send + Sync + 'static,
        may_be_dropped: bool,
    ) where
        Request: Json + Send,
        Reply: Json,
        Work: Future<Output = Result<Reply, Refusal>> + Send,
    {
        let handler = move |call, json| {
            let work = async move {
                let request = Request::from_json(json)?;
                Ok(method(call, request).await?.to_json())
            };
            run(work.boxed(), may_be_dropped)
        };
        self.rest.push((Route::parse(route), Box::new(handler)));
    }
}

fn run<T: Send + 'static>(
    work: BoxFuture<'static, Result<T, Refusal>>,
    may_be_dropped: bool,
) -> BoxFuture<'static, Result<T, Refusal>> {
    if may_be_dropped {
        return work;
    }
    tokio::spawn(work)
        .map(|joined| joined.unwrap_or_else(|error| Err(Refusal::Internal(error.to_string()))))
        .boxed()
}

impl Route {
    pub(crate) fn parse(text: &str) -> Self {
        let text = text
            .replace("DEVICE", "REGISTRY/devices/*")
            .replace("REGISTRY", "LOCATION/registries/*")
            .replace("LOCATION", "PROJECT/locations/*")
            .replace("TOPIC", "PROJECT/topics/*")
            .replace("SUBSCRIPTION", "PROJECT/subscriptions/*")
            .replace("PROJECT", "projects/*");
        let mut parts = text.split([' ', '{', '=', '}']).map(str::to_owned);
        let mut next = || parts.next().unwrap_or_default();
        let (verb, _) = (next(), next());
        Self { verb, field: next(), pattern: next(), suffix: next(), body: next() }
    }

    /// The part of `path` that is the resource's name, still percent-encoded.
    pub(crate) fn name_in<'a>(&self, verb: &str, path: &'a str) -> Option<&'a str> {
        let name =
            path.strip_suffix(self.suffix.as_str()).filter(|_| self.verb == verb || self.verb == "*")?;
        let (mut wanted, mut given) = (self.pattern.split('/'), name.split('/'));
        let all_match = wanted.all(|wanted| {
            given.next().is_some_and(|given| wanted == given || (wanted == "*" && !given.is_empty()))
        });
        (all_match && given.next().is_none()).then_some(name)
    }
}
