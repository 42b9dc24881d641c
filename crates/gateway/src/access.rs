//! Operator tokens, roles and permissions.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use parking_lot::RwLock;
use tokio_util::sync::CancellationToken;
use weirgate_registry::{Role, Token};

use crate::routes::LiveRegistry;
use crate::{Gateway, Refusal, sha256};

pub(crate) const OWNER: &str = "owner";
const IN_DOUBT: Refusal = Refusal::Unavailable("this node cannot check tokens without PostgreSQL");

pub const ROLES: [(Role, &str); 8] = [
    (Role::Viewer, "roles/cloudiot.viewer"),
    (Role::DeviceController, "roles/cloudiot.deviceController"),
    (Role::Provisioner, "roles/cloudiot.provisioner"),
    (Role::Editor, "roles/cloudiot.editor"),
    (Role::Admin, "roles/cloudiot.admin"),
    (Role::Subscriber, "roles/pubsub.subscriber"),
    (Role::MetricsReader, "roles/monitoring.viewer"),
    (Role::LimitChecker, "roles/weirgate.limitChecker"),
];

pub fn role_name(role: Role) -> &'static str {
    ROLES[role as usize].1
}

/// Takes a role's full name, or the part after the dot where that is not ambiguous.
pub fn parse_role(field: &str, name: &str) -> Result<Role, Refusal> {
    let is_named = |full: &str| {
        full == name || full.rsplit('.').next().is_some_and(|short| short.eq_ignore_ascii_case(name))
    };
    let found = ROLES.iter().find(|(_, full)| is_named(full)).map(|(role, _)| *role);
    found.ok_or_else(|| {
        Refusal::invalid(field, format_args!("must be one of {}", ROLES.map(|(_, name)| name).join(", ")))
    })
}

macro_rules! permissions {
    ($($variant:ident $name:literal $least:ident $($narrow:ident)*;)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Permission { $($variant,)+ }

        impl Permission {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            fn is_in(self, role: Role) -> bool {
                match self { $(Self::$variant => (Role::$least..=Role::Admin).contains(&role) $(|| role == Role::$narrow)*,)+ }
            }
        }
    };
}

// Each of Google's five roles includes those before it. After the least of them that holds a
// permission come the narrow roles that hold it too.
permissions! {
    GetRegistry "cloudiot.registries.get" Viewer;
    ListRegistries "cloudiot.registries.list" Viewer;
    GetDevice "cloudiot.devices.get" Viewer;
    ListDevices "cloudiot.devices.list" Viewer;
    UpdateConfig "cloudiot.devices.updateConfig" DeviceController;
    SendCommand "cloudiot.devices.sendCommand" DeviceController;
    CreateDevice "cloudiot.devices.create" Provisioner;
    DeleteDevice "cloudiot.devices.delete" Provisioner;
    UpdateDevice "cloudiot.devices.update" Provisioner;
    Bind "cloudiot.devices.bindGateway" Provisioner;
    Unbind "cloudiot.devices.unbindGateway" Provisioner;
    CreateRegistry "cloudiot.registries.create" Editor;
    DeleteRegistry "cloudiot.registries.delete" Editor;
    UpdateRegistry "cloudiot.registries.update" Editor;
    GetPolicy "cloudiot.registries.getIamPolicy" Admin;
    SetPolicy "cloudiot.registries.setIamPolicy" Admin;
    ViewTopics "pubsub.topics.get" Viewer Subscriber;
    ManageTopics "pubsub.topics.update" Editor;
    RouteToTopic "pubsub.topics.publish" Editor;
    Consume "pubsub.subscriptions.consume" Editor Subscriber;
    DiscardAnyBacklog "pubsub.subscriptions.delete" Editor;
    Push "weirgate.subscriptions.push" Editor;
    ViewActivity "weirgate.activity.list" Viewer;
    ViewQuotas "weirgate.quotas.get" Viewer MetricsReader;
    ViewMetrics "weirgate.metrics.get" Viewer MetricsReader;
    CheckLimits "weirgate.limits.check" Editor LimitChecker;
    ManageLimits "weirgate.limits.update" Admin;
    ManageTokens "weirgate.tokens.update" Admin;
}

/// Someone who has shown an operator token. Only [`Gateway::operator`] makes one.
#[derive(Clone)]
pub struct Caller(Arc<Identity>);

struct Identity {
    /// `None` for the owner.
    token: Option<Token>,
    revoked: CancellationToken,
    /// It was ended only because nobody knows whether it has been revoked.
    is_in_doubt: AtomicBool,
}

/// Every token, by the hash of its secret.
pub(crate) struct Operators {
    callers: RwLock<HashMap<[u8; 32], Caller>>,
    is_suspended: AtomicBool,
}

impl Caller {
    fn new(token: Option<Token>) -> Self {
        Self(Arc::new(Identity { token, revoked: CancellationToken::new(), is_in_doubt: false.into() }))
    }

    pub fn name(&self) -> &str {
        self.token().map_or(OWNER, |token| &token.name)
    }

    /// `None` for the owner.
    pub fn token(&self) -> Option<&Token> {
        self.0.token.as_ref()
    }

    pub fn is_owner(&self) -> bool {
        self.token().is_none()
    }

    /// Stands for this very token, and not for a later one of the same name. `None` for the owner.
    pub(crate) fn fingerprint(&self) -> Option<String> {
        Some(self.token()?.sha256[..16].iter().map(|byte| format!("{byte:02x}")).collect())
    }

    /// Ready, with what to say, once the token is revoked. That must end whatever it has open.
    pub fn revoked(&self) -> impl Future<Output = Refusal> + use<> {
        let identity = self.0.clone();
        async move {
            identity.revoked.cancelled().await;
            if identity.is_in_doubt.load(SeqCst) { IN_DOUBT } else { Refusal::BadOperatorToken }
        }
    }

    pub fn is_revoked(&self) -> bool {
        self.0.revoked.is_cancelled()
    }

    /// Whether its role in `project` allows this.
    pub fn may(&self, permission: Permission, project: &str) -> bool {
        self.may_on(permission, project, None)
    }

    /// A registry's policy can grant more, but only to tokens of the registry's own project.
    pub(crate) fn may_on(
        &self,
        permission: Permission,
        project: &str,
        registry: Option<&LiveRegistry>,
    ) -> bool {
        let Some(token) = self.token() else { return true };
        let is_granted = |registry: &LiveRegistry| {
            let member = format!("serviceAccount:{}", token.name);
            let routes = registry.routes.load();
            routes
                .settings
                .policy
                .members
                .iter()
                .any(|(&role, members)| permission.is_in(role) && members.contains(&member))
        };
        token.project == project && (permission.is_in(token.role) || registry.is_some_and(is_granted))
    }

    pub(crate) fn require(
        &self,
        permission: Permission,
        project: &str,
        registry: Option<&LiveRegistry>,
    ) -> Result<(), Refusal> {
        match self.token() {
            Some(token) if !self.may_on(permission, project, registry) => Err(Refusal::Denied(format!(
                "The token {} lacks the permission {} in project {}. It has {} in project {}.",
                token.name,
                permission.name(),
                Refusal::quote(project),
                role_name(token.role),
                token.project,
            ))),
            _ => Ok(()),
        }
    }

    pub(crate) fn require_owner(&self, to: &str) -> Result<(), Refusal> {
        if self.is_owner() { Ok(()) } else { Err(Refusal::Denied(format!("Only the owner may {to}."))) }
    }
}

impl Operators {
    pub(crate) fn new(tokens: Vec<Token>) -> Self {
        let callers = tokens.into_iter().map(|token| (token.sha256, Caller::new(Some(token)))).collect();
        Self { callers: RwLock::new(callers), is_suspended: false.into() }
    }

    /// Turns away all but the owner until [`replace`](Self::replace), with an answer that clients retry.
    pub(crate) fn suspend(&self) {
        self.is_suspended.store(true, SeqCst);
        self.revoke(|_, caller| {
            caller.0.is_in_doubt.store(!caller.is_owner(), SeqCst);
            !caller.is_owner()
        });
    }

    pub(crate) fn add(&self, token: Token) {
        self.callers.write().insert(token.sha256, Caller::new(Some(token)));
    }

    /// Keeps the owner's, and whatever the tokens that stay have open.
    pub(crate) fn replace(&self, tokens: Vec<Token>) {
        let kept: HashMap<_, _> = tokens.into_iter().map(|token| (token.sha256, token)).collect();
        self.revoke(|hash, caller| !caller.is_owner() && !kept.contains_key(hash));
        let all = &mut *self.callers.write();
        kept.into_iter()
            .for_each(|(hash, token)| _ = all.entry(hash).or_insert_with(|| Caller::new(Some(token))));
        self.is_suspended.store(false, SeqCst);
    }

    pub(crate) fn revoke(&self, is_revoked: impl Fn(&[u8; 32], &Caller) -> bool) {
        self.callers
            .write()
            .extract_if(|hash, caller| is_revoked(hash, caller))
            .for_each(|(_, caller)| caller.0.revoked.cancel());
    }

    /// In order of name.
    pub(crate) fn tokens_of(&self, project: &str) -> Vec<Token> {
        let all = self.callers.read();
        let mut tokens: Vec<_> =
            all.values().filter_map(Caller::token).filter(|it| it.project == project).cloned().collect();
        tokens.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        tokens
    }
}

impl Gateway {
    pub fn operator(&self, secret: &str) -> Result<Caller, Refusal> {
        // Looking up the hash leaks nothing useful through timing.
        let caller = self.operators.callers.read().get(&sha256(secret.as_bytes())).cloned();
        caller.ok_or(if self.operators.is_suspended.load(SeqCst) {
            IN_DOUBT
        } else {
            Refusal::BadOperatorToken
        })
    }

    /// Whether the caller's role, or the policy of the registry with this name, allows this.
    pub fn may_in_registry(&self, caller: &Caller, permission: Permission, registry: &str) -> bool {
        let registry = self.directory.registry(registry);
        registry.is_some_and(|registry| caller.may_on(permission, &registry.project.id, Some(&registry)))
    }

    /// Makes `secret` the owner's token, and revokes the one before it.
    pub fn set_owner_token(&self, secret: &str) {
        let hash = sha256(secret.as_bytes());
        self.operators.revoke(|other, caller| caller.is_owner() && *other != hash);
        self.operators.callers.write().entry(hash).or_insert_with(|| Caller::new(None));
    }
}
