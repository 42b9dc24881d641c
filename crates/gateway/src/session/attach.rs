//! Attaching devices to a gateway's session, and detaching them.

use std::sync::Arc;
use std::task::{Context, Poll};

use weirgate_quota::{Instant, Quota};
use weirgate_registry::AuthMethod;

use super::{Effect, Fault, Member, Notice, Session, Step};
use crate::activity::EventType;
use crate::identity::{Actor, conceal};
use crate::{DeviceName, Gateway, Now, Refusal, RelayFault};

impl Session {
    /// Attaches the device that `key` names. Attaching it again only renews its token.
    pub fn attach(&mut self, key: &str, token: &str, context: &mut Context<'_>, now: Now) -> Step<()> {
        if !self.is_gateway() {
            return Step::Fault(Fault::close(RelayFault::NotAGateway.into()));
        }
        let attached = self.attached.get_or_insert_default();
        let checking = attached.checking.get_or_insert_with(|| {
            Box::pin(self.gateway.clone().vouch(
                self.own.actor.clone(),
                key.to_owned(),
                token.to_owned(),
                now,
            ))
        });
        let Poll::Ready(checked) = checking.as_mut().poll(context) else { return Step::Hold(Instant::NEVER) };
        attached.checking = None;
        match checked.and_then(|actor| self.add_member(actor, now)) {
            Ok(()) => Step::Done(()),
            Err(refusal) => {
                let named = Refusal::Denied(format!("Could not attach {}. {refusal}", Refusal::quote(key)));
                let recorded = if matches!(refusal, Refusal::Quota(_)) { &refusal } else { &named };
                self.record_refusal(EventType::AttachToGateway, recorded, now);
                Step::Fault(Fault { refusal: conceal(refusal), effect: Effect::Rejected })
            }
        }
    }

    /// Detaching a device that is not attached does nothing.
    pub fn detach(&mut self, key: &str, now: Now) -> Result<(), Fault> {
        if !self.is_gateway() {
            return Err(Fault::close(RelayFault::NotAGateway.into()));
        }
        if let Ok(num_id) = self.resolve(key) {
            self.remove_member(num_id, None, now);
        }
        Ok(())
    }

    fn add_member(&mut self, actor: Actor, now: Now) -> Result<(), Refusal> {
        let (num_id, limits) =
            (actor.device.num_id, &self.own.actor.device.registry.project.policy.load_full().limits);
        let attached = self.attached.get_or_insert_default();
        if let Some(member) = attached.members.get_mut(&num_id) {
            member.actor = actor;
        } else {
            limits.check(Quota::AttachedDevicesPerGateway, attached.members.len() + 1)?;
            let number = self.gateway.begin_session(&actor, &self.mailbox, now)?;
            attached.num_ids.insert(actor.device.id().into(), num_id);
            attached.members.insert(num_id, Member::new(actor, number));
        }
        let member = &attached.members[&num_id];
        member.actor.note_gateway_use(now);
        self.next_check = self.next_check.min(member.token_expiry(now));
        // An unbind that came between the check and the link found no session to tell.
        member.actor.check(now).inspect_err(|refusal| drop(self.remove_member(num_id, Some(refusal), now)))
    }

    /// Detaches a device without the gateway having asked, and tells it.
    pub(super) fn expel(&mut self, num_id: u64, cause: Refusal, now: Now) {
        if let Some(member) = self.remove_member(num_id, Some(&cause), now) {
            self.notices.push_back(Notice::Detached { device: member.actor.device.id().to_owned(), cause });
        }
    }

    pub(super) fn remove_member(&mut self, num_id: u64, cause: Option<&Refusal>, now: Now) -> Option<Member> {
        let attached = self.attached.as_mut()?;
        let member = attached.members.remove(&num_id)?;
        attached.num_ids.remove(member.actor.device.id());
        self.gateway.end_session(&member.actor, member.number, cause, now);
        self.withdraw(num_id, None);
        Some(member)
    }
}

impl Gateway {
    /// Checks, by the gateway's auth method, that it may act for a device.
    async fn vouch(
        self: Arc<Self>,
        gateway: Actor,
        key: String,
        token: String,
        now: Now,
    ) -> Result<Actor, Refusal> {
        let (method, origin) = (gateway.device.auth_method()?, gateway.origin);
        let device = self.find_neighbour(&gateway.device, &key).await?;
        // The gateway is not told whether a device exists that it may not act for.
        let device = device.ok_or(if method == AuthMethod::DeviceToken {
            Refusal::Unknown("device")
        } else {
            RelayFault::NotBound.into()
        });
        let mut actor = gateway.relaying(device?);
        let mut checked = actor.check(now);
        if checked == Err(RelayFault::DeviceTokenNeeded.into()) && !token.is_empty() {
            checked = actor.device.prove(token.as_bytes(), now).and_then(|proof| {
                actor.proof = Some(proof);
                actor.check(now)
            });
        }
        if let Err(refusal) = &checked {
            let name = DeviceName::parse(&actor.device.name);
            self.record_failed_sign_in(
                name,
                Some(&actor.device),
                EventType::AttachToGateway,
                origin,
                refusal,
                now,
            );
        }
        checked?;
        self.lease_for_session(&actor.device, false).await.map(|()| actor)
    }
}
