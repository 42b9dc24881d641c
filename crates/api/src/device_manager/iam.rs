use std::collections::{BTreeMap, BTreeSet};

use google_iam::google::iam::v1 as iam;
use weirgate_gateway::registry::Policy;
use weirgate_gateway::{Refusal, parse_role, role_name};

use crate::Call;

pub(crate) async fn get(call: Call, request: iam::GetIamPolicyRequest) -> Result<iam::Policy, Refusal> {
    call.gateway.policy(&call.caller, &request.resource).await.map(write)
}

pub(crate) async fn set(call: Call, request: iam::SetIamPolicyRequest) -> Result<iam::Policy, Refusal> {
    let policy = request.policy.ok_or_else(|| Refusal::invalid("policy", "is required"))?;
    if !policy.audit_configs.is_empty() {
        return Err(Refusal::Unimplemented("The field auditConfigs".into()));
    }
    let mut members = BTreeMap::<_, BTreeSet<_>>::new();
    for binding in policy.bindings {
        // Ignoring a condition would grant more than was asked for.
        if binding.condition.is_some() {
            return Err(Refusal::Unimplemented("The field condition".into()));
        }
        members
            .entry(parse_role("policy.bindings.role", &binding.role)?)
            .or_default()
            .extend(binding.members);
    }
    members.retain(|_, members| !members.is_empty());
    // An etag that we never gave matches no revision.
    let revision =
        (!policy.etag.is_empty()).then(|| policy.etag[..].try_into().map_or(u64::MAX, u64::from_be_bytes));
    call.gateway.set_policy(&call.caller, &request.resource, members, revision).await.map(write)
}

pub(crate) async fn test(
    call: Call,
    request: iam::TestIamPermissionsRequest,
) -> Result<iam::TestIamPermissionsResponse, Refusal> {
    let permissions =
        call.gateway.held_permissions(&call.caller, &request.resource, request.permissions).await?;
    Ok(iam::TestIamPermissionsResponse { permissions })
}

fn write(policy: Policy) -> iam::Policy {
    let binding = |(role, members)| iam::Binding {
        role: role_name(role).into(),
        members: Vec::from_iter(members),
        condition: None,
    };
    let etag = policy.revision.to_be_bytes().to_vec().into();
    iam::Policy {
        version: 1,
        bindings: policy.members.into_iter().map(binding).collect(),
        audit_configs: Vec::new(),
        etag,
    }
}
