//! A registry's IAM policy.

use std::collections::{BTreeMap, BTreeSet};

use weirgate_quota::Operation;
use weirgate_registry::{Policy, RegistrySettings, Role};

use crate::{Caller, Gateway, Permission, Refusal, names, role_name};

const MAX_MEMBERS: usize = 1_500;

impl Gateway {
    pub async fn policy(&self, caller: &Caller, resource: &str) -> Result<Policy, Refusal> {
        Ok(self
            .registry_to_read(caller, Permission::GetPolicy, "resource", resource)
            .await?
            .routes
            .load()
            .settings
            .policy
            .clone())
    }

    /// Replaces the policy. If `revision` is given, it must be the present one's.
    pub async fn set_policy(
        &self,
        caller: &Caller,
        resource: &str,
        members: BTreeMap<Role, BTreeSet<String>>,
        revision: Option<u64>,
    ) -> Result<Policy, Refusal> {
        let set = async {
            let registry = self.registry_for(caller, Permission::SetPolicy, "resource", resource)?;
            if let Some(&role) = members.keys().find(|&&role| role > Role::Admin) {
                return Err(Refusal::invalid(
                    "policy.bindings.role",
                    format_args!("must be a roles/cloudiot role, not {}", role_name(role)),
                ));
            }
            if members.values().map(BTreeSet::len).sum::<usize>() > MAX_MEMBERS {
                return Err(Refusal::invalid(
                    "policy.bindings",
                    format_args!("must hold at most {MAX_MEMBERS} members"),
                ));
            }
            // Users and groups from a policy made for Google are kept, and match no token.
            for member in members.values().flatten() {
                names::check_label("policy.bindings.members", member)?;
                if member.split_once(':').is_none_or(|(kind, name)| kind.is_empty() || name.is_empty()) {
                    let rule = format!("must be serviceAccount:TOKEN_NAME, not {}", Refusal::quote(member));
                    return Err(Refusal::invalid("policy.bindings.members", rule));
                }
            }
            let old = registry.routes.load().settings.clone();
            if revision.is_some_and(|revision| revision != old.policy.revision) {
                return Err(Refusal::Conflict(
                    "The policy has changed since that etag. Get it again and retry.".into(),
                ));
            }
            self.charge(Operation::ApiUpdate, &registry.project, None, None).await?;
            let policy = Policy { members, revision: old.policy.revision + 1 };
            self.replace_settings(&registry, RegistrySettings { policy: policy.clone(), ..old })
                .await
                .map(|()| policy)
        };
        self.write(caller, "SetIamPolicy", resource, set).await
    }

    /// Those of `permissions` that the caller holds. None, on a registry that does not exist.
    pub async fn held_permissions(
        &self,
        caller: &Caller,
        resource: &str,
        mut permissions: Vec<String>,
    ) -> Result<Vec<String>, Refusal> {
        let [project, ..] = names::parse("resource", resource, ["projects", "locations", "registries"])?;
        if permissions.iter().any(|permission| permission.contains('*')) {
            return Err(Refusal::invalid("permissions", "must not hold a wildcard"));
        }
        let is_insider = caller.token().is_none_or(|token| token.project == project);
        let Some(registry) = self.directory.registry(resource).filter(|_| is_insider) else {
            return Ok(Vec::new());
        };
        self.charge(Operation::ApiRead, &registry.project, None, None).await?;
        let is_held = |name: &String| {
            Permission::ALL.iter().any(|&it| it.name() == name && caller.may_on(it, project, Some(&registry)))
        };
        permissions.retain(is_held);
        Ok(permissions)
    }
}
