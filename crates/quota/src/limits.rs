use std::time::Duration;

use foldhash::HashMap;

use crate::{Action, Exceeded, Kind, Limit, LimitId, Operation, Quota, Setting};

/// Every limit in force for one project. It holds no usage, so a new one can be swapped in live.
#[derive(Clone, Debug)]
pub struct Limits {
    settings: [Setting; Quota::ALL.len()],
    by_operation: [Vec<Limit>; Operation::COUNT],
    /// Custom limits that name one agent.
    by_agent: HashMap<Box<str>, Vec<Limit>>,
}

impl Limits {
    /// The built-in rows, each with the setting that `setting` gives it.
    pub fn new(setting: impl Fn(Quota) -> Setting) -> Self {
        let settings = Quota::ALL.map(setting);
        let mut by_operation: [Vec<Limit>; Operation::COUNT] = Default::default();
        for (quota, Setting { limit: amount, action }) in Quota::ALL.into_iter().zip(settings) {
            let Kind::Rate { scope, dimension, window, operations } = quota.row().kind else { continue };
            let limit = Limit { id: LimitId::Builtin(quota), scope, dimension, window, amount, action };
            for &operation in operations {
                by_operation[operation as usize].push(limit);
            }
            if quota == Quota::MqttMessagesPerConnection {
                // A limit of zero stops messages; pings and subscriptions must still get through.
                let twin =
                    Limit { id: LimitId::OtherPackets, amount: amount.max(quota.row().default), ..limit };
                by_operation[Operation::MqttOtherPacket as usize].push(twin);
            }
        }
        Self { settings, by_operation, by_agent: HashMap::default() }
    }

    /// Stacks a custom limit on the others, for one agent or for all.
    pub fn stack(&mut self, limit: Limit, agent: Option<&str>) {
        match agent {
            Some(agent) => self.by_agent.entry(agent.into()).or_default().push(limit),
            None => Operation::CUSTOM
                .iter()
                .for_each(|&operation| self.by_operation[operation as usize].push(limit)),
        }
    }

    pub fn setting(&self, quota: Quota) -> Setting {
        self.settings[quota as usize]
    }

    pub fn get(&self, quota: Quota) -> u64 {
        self.setting(quota).limit
    }

    pub fn duration(&self, quota: Quota) -> Duration {
        Duration::from_secs(self.get(quota))
    }

    /// Checks a size or a count. Exactly the limit is allowed.
    pub fn check(&self, quota: Quota, amount: usize) -> Result<(), Exceeded> {
        let limit = self.get(quota);
        if amount as u64 <= limit { Ok(()) } else { Err(Exceeded::size(quota, limit)) }
    }

    pub(crate) fn for_everyone(&self, operation: Operation) -> &[Limit] {
        &self.by_operation[operation as usize]
    }

    pub(crate) fn for_agent(&self, operation: Operation, agent: &str) -> &[Limit] {
        if self.by_agent.is_empty() || !Operation::CUSTOM.contains(&operation) {
            return &[];
        }
        self.by_agent.get(agent).map_or(&[], Vec::as_slice)
    }
}

impl Default for Limits {
    /// Cloud IoT Core's values.
    fn default() -> Self {
        Self::new(|quota| Setting { limit: quota.row().default, action: Action::Deny })
    }
}
