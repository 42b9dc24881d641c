//! Links between pages. Ids may hold `%` and `+`, and an agent's name may hold anything.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use weirgate_gateway::{DeviceName, Permission};

use crate::visit::Visit;

/// The page of a resource.
pub(crate) fn link(name: &str) -> String {
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'-').remove(b'.').remove(b'_');
    format!("/{}", utf8_percent_encode(name, ESCAPED))
}

/// Empty values are left out.
pub(crate) fn with_query(path: &str, fields: &[(&str, &str)]) -> String {
    let given = fields.iter().filter(|(_, value)| !value.is_empty());
    let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish();
    if query.is_empty() { path.to_owned() } else { format!("{path}?{query}") }
}

/// The Limits tab of a device, or of an agent of `:checkLimits`. To a token that may see usage but
/// no devices, a device is an agent like any other.
pub(crate) fn limits_of_agent(visit: &Visit, agent: &str) -> String {
    match DeviceName::parse(agent).filter(|name| name.project == visit.project) {
        Some(_) if visit.may(Permission::GetDevice) => link(&format!("{agent}/limits")),
        _ => with_query(&visit.link("/agents"), &[("agent", agent)]),
    }
}

/// A device's id, or the whole name of another agent.
pub(crate) fn agent_label(agent: &str) -> &str {
    DeviceName::parse(agent).map_or(agent, |name| name.device)
}

pub(crate) fn last_id(name: &str) -> &str {
    name.rsplit('/').next().unwrap_or_default()
}
