//! Which page a path names. A registry's and a device's path is its resource name.

use percent_encoding::percent_decode_str;
use weirgate_gateway::Refusal;

use crate::fields::Fields;
use crate::pages::{
    activity, agents, device, overview, registries, registry, subscriptions, tenant, tokens, welcome,
};
use crate::ui::layout::Page;
use crate::visit::{Done, Visit};

pub(crate) enum Route {
    Home,
    Ca,
    Welcome,
    Overview,
    Registries,
    Registry {
        name: String,
        tab: String,
    },
    Device {
        name: String,
        tab: String,
    },
    /// The event stream of the device with this name.
    Telemetry(String),
    Agents,
    Activity,
    Tenant {
        tab: String,
    },
    Subscriptions,
    Tokens,
    Unknown,
}

impl Route {
    /// Also gives the project, if the path names one.
    pub(crate) fn parse(path: &str) -> (Option<String>, Self) {
        let parts = path.trim_end_matches('/').split('/').skip(1);
        let decoded: Vec<_> = parts.map(|part| percent_decode_str(part).decode_utf8_lossy()).collect();
        let parts: Vec<&str> = decoded.iter().map(|part| &**part).collect();
        let name = |length: usize| parts[..length].join("/");
        let route = match parts[..] {
            _ if parts.iter().any(|part| part.is_empty() || part.contains('/')) => Self::Unknown,
            [] => Self::Home,
            ["ca.pem"] => Self::Ca,
            ["welcome"] => Self::Welcome,
            ["projects", project, ref rest @ ..] => {
                let route = match *rest {
                    [] => Self::Overview,
                    ["registries"] => Self::Registries,
                    ["locations", _, "registries", _, "devices", _, "telemetry"] => Self::Telemetry(name(8)),
                    ["locations", _, "registries", _, "devices", _, ref tab @ ..] => {
                        Self::Device { name: name(8), tab: tab.join("/") }
                    }
                    ["locations", _, "registries", _, ref tab @ ..] => {
                        Self::Registry { name: name(6), tab: tab.join("/") }
                    }
                    ["agents"] => Self::Agents,
                    ["activity"] => Self::Activity,
                    ["tenant", ref tab @ ..] => Self::Tenant { tab: tab.join("/") },
                    ["subscriptions"] => Self::Subscriptions,
                    ["tokens"] => Self::Tokens,
                    _ => Self::Unknown,
                };
                return (Some(project.to_owned()), route);
            }
            _ => Self::Unknown,
        };
        (None, route)
    }

    pub(crate) async fn show(&self, visit: &Visit) -> Result<Page, Refusal> {
        match self {
            Self::Welcome => Ok(welcome::show(visit, None)),
            Self::Overview => overview::show(visit).await,
            Self::Registries => registries::show(visit).await,
            Self::Registry { name, tab } => registry::show(visit, name, tab).await,
            Self::Device { name, tab } => device::show(visit, name, tab).await,
            Self::Agents => agents::show(visit).await,
            Self::Activity => activity::show(visit).await,
            Self::Tenant { tab } => tenant::show(visit, tab).await,
            Self::Subscriptions => subscriptions::show(visit).await,
            Self::Tokens => tokens::show(visit),
            Self::Home | Self::Ca | Self::Telemetry(_) | Self::Unknown => Err(no_such_page()),
        }
    }

    pub(crate) async fn submit(&self, visit: &Visit, form: &Fields) -> Result<Done, Refusal> {
        match self {
            Self::Welcome | Self::Overview => welcome::submit(visit, form).await,
            Self::Registries => registries::submit(visit, form).await,
            Self::Registry { name, .. } => registry::submit(visit, name, form).await,
            Self::Device { name, .. } => device::submit(visit, name, form).await,
            Self::Agents => agents::submit(visit, form).await,
            Self::Tenant { .. } => tenant::submit(visit, form).await,
            Self::Subscriptions => subscriptions::submit(visit, form).await,
            Self::Tokens => tokens::submit(visit, form).await,
            Self::Home | Self::Ca | Self::Telemetry(_) | Self::Activity | Self::Unknown => {
                Err(no_such_page())
            }
        }
    }
}

pub(crate) fn no_such_page() -> Refusal {
    Refusal::NotFound("This page".into())
}
