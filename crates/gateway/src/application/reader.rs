//! A connected application: which messages it is sent, which wait, and which are skipped.

use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;
use weirgate_quota::Instant;
use weirgate_topics::{Consumer, Delivery, Error, Message, Subscription};

use super::SessionKind;
use super::cleanup::Cleanup;
use super::filters::Filters;
use super::in_flight::{InFlight, PACKET_ID_PATIENCE, Progress, packet_id};
use super::leases::Leases;
use super::reports::Reports;
use super::resumption::Resumption;
use super::seats::Seat;
use super::topic_name::TopicName;
use super::unmatched::Unmatched;
use crate::{Now, Qos, Refusal};

/// One PUBLISH to an application.
pub struct Publication<'a> {
    /// In pieces.
    pub topic: [&'a str; 6],
    /// `None` at QoS 0.
    pub packet_id: Option<u16>,
    pub is_duplicate: bool,
    pub message: &'a Message,
}

/// The door's end of an application's connection.
pub trait Recipient {
    /// Whether it takes another message, with this many unacknowledged.
    fn has_room(&self, unacknowledged: usize) -> bool;

    /// Fails only if the packet would be too large for the client.
    fn send(&mut self, publication: Publication<'_>) -> Result<(), Refusal>;
}

/// Dropping it gives back what it has not acknowledged.
pub struct Application {
    kind: SessionKind,
    filters: Filters,
    saving: Option<Saving>,
    leases: Leases,
    in_flight: InFlight,
    unmatched: Unmatched,
    cleanup: Cleanup,
    packet_id_wait: PacketIdWait,
    has_reported_leases: bool,
    ended: BoxFuture<'static, Refusal>,
    reports: Reports,
    seat: Arc<Seat>,
}

struct Saving {
    write: BoxFuture<'static, Result<(), Error>>,
    restarts_grace: bool,
}

/// Whether the next message is waiting because its packet id is in flight.
#[derive(Clone, Copy)]
enum PacketIdWait {
    No,
    ReportAt(Instant),
    Reported,
}

impl Application {
    pub(super) fn new(
        subscription: Arc<Subscription>,
        kind: SessionKind,
        resumption: Option<Resumption>,
        reports: Reports,
        seat: Seat,
    ) -> Self {
        let now = seat.gateway.clock.now();
        let settings = subscription.settings();
        let revoked = reports.caller.revoked();
        let replaced = seat.replaced().clone().cancelled_owned();
        let mut application = Self {
            kind,
            filters: Filters::default(),
            saving: None,
            leases: Leases::new(subscription),
            in_flight: InFlight::default(),
            unmatched: Unmatched::default(),
            cleanup: Cleanup::default(),
            packet_id_wait: PacketIdWait::No,
            has_reported_leases: false,
            ended: Box::pin(async {
                tokio::select! {
                    refusal = revoked => refusal,
                    () = replaced => Refusal::Replaced,
                }
            }),
            reports,
            seat: Arc::new(seat),
        };
        if let Some(resumption) = resumption {
            application.in_flight = resumption.in_flight;
            application.cleanup = resumption.cleanup.filter(|it| it.is_owed(now.instant)).unwrap_or_default();
        }
        for (filter, &qos) in settings.mqtt_filters.iter().flatten() {
            // Earlier versions stored filters that can match nothing. Those are reported and left out.
            let _ = application.subscribe(filter, if qos == 0 { Qos::AtMostOnce } else { Qos::AtLeastOnce });
        }
        application.start_grace(now);
        application
    }

    /// Whether it found the session that it had before.
    pub fn is_resumed(&self) -> bool {
        self.kind == SessionKind::Resumed
    }

    pub fn is_durable(&self) -> bool {
        self.kind != SessionKind::Clean
    }

    /// Call [`save_filters`](Self::save_filters) after a packet's last filter.
    pub fn subscribe(&mut self, filter: &str, qos: Qos) -> Result<Qos, Refusal> {
        let added = self.filters.add(filter, qos);
        let is_new = added.inspect_err(|refusal| self.reports.refused_filter(filter, refusal))?;
        if is_new {
            self.cleanup.want(filter);
            self.leases.rewind(self.unmatched.take());
            self.packet_id_wait = PacketIdWait::No;
        }
        Ok(qos)
    }

    /// Says whether it had the filter. What is in flight stays so. Call [`save_filters`](Self::save_filters) next.
    pub fn unsubscribe(&mut self, filter: &str) -> bool {
        self.filters.remove(filter)
    }

    /// Nothing is delivered until [`poll_saved`](Self::poll_saved) is ready.
    pub fn save_filters(&mut self, now: Now) {
        self.leases.suspend_fetch();
        let subscription = self.leases.subscription().clone();
        let filters = Some(self.filters.to_stored());
        let has_changed = subscription.settings().mqtt_filters != filters;
        if has_changed {
            subscription.change_settings(|settings| settings.mqtt_filters = filters);
        }
        // Otherwise a client that repeats its SUBSCRIBE as a heartbeat would be held up for ever.
        let restarts_grace = has_changed || !self.is_out_of_leases();
        if restarts_grace {
            self.start_grace(now);
        }
        self.saving =
            Some(Saving { write: Box::pin(async move { subscription.save().await }), restarts_grace });
    }

    /// Ready once the filters are stored. Only then may the client be answered.
    pub fn poll_saved(&mut self, context: &mut Context<'_>, now: Now) -> Poll<Result<(), Refusal>> {
        self.check_open(context)?;
        if let Some(saving) = &mut self.saving {
            ready!(saving.write.as_mut().poll(context))?;
            // The client's next SUBSCRIBE may have waited for a slow disk.
            if saving.restarts_grace {
                self.start_grace(now);
            }
            self.saving = None;
        }
        Poll::Ready(Ok(()))
    }

    /// A PUBACK. One with a `failure` code acknowledges too [MQTT-4.4.0-2], so it is reported.
    pub fn acknowledge(&mut self, packet_id: u16, failure: Option<u8>) {
        let Some((message_id, lease)) = self.in_flight.acknowledge(packet_id) else { return };
        if let Some(ack_id) = lease {
            self.leases.finished.push(ack_id);
        }
        if let Some(reason_code) = failure {
            self.reports.rejected(message_id, reason_code);
        }
    }

    /// Sends what it can. Call it again when the waker fires, when the recipient has more room, after
    /// each packet, and at the [`deadline`](Self::deadline). An error ends the connection.
    pub fn deliver(
        &mut self,
        recipient: &mut impl Recipient,
        context: &mut Context<'_>,
        now: Now,
    ) -> Result<(), Refusal> {
        self.check_open(context)?;
        if self.saving.is_some() {
            return Ok(());
        }
        if now.instant >= self.skips_at() {
            self.end_grace(now);
        }
        loop {
            while let Some(delivery) = self.leases.fetched.pop_front() {
                if !self.dispatch(&delivery, recipient, now) {
                    self.leases.fetched.push_front(delivery);
                    break;
                }
                self.packet_id_wait = PacketIdWait::No;
            }
            self.leases.acknowledge_finished();
            self.report_leases();
            if !self.leases.fetched.is_empty() || !(self.leases.is_fetching() || self.wants_messages()) {
                return Ok(());
            }
            let Poll::Ready(deliveries) = self.leases.poll_fetch(context)? else { return Ok(()) };
            self.in_flight.note_leased(&deliveries);
            self.leases.accept(deliveries);
        }
    }

    pub fn deadline(&self) -> Instant {
        match self.packet_id_wait {
            _ if self.saving.is_some() => Instant::NEVER,
            PacketIdWait::ReportAt(time) => time.min(self.skips_at()),
            PacketIdWait::No | PacketIdWait::Reported => self.skips_at(),
        }
    }

    /// Ends the connection's hold on the session. The future is ready once all is given back, which a
    /// gateway that is stopping should wait for.
    pub fn close(self) -> impl Future<Output = ()> + use<> {
        self.seat.freed.clone().cancelled_owned()
    }

    fn check_open(&mut self, context: &mut Context<'_>) -> Result<(), Refusal> {
        match self.ended.as_mut().poll(context) {
            Poll::Ready(refusal) => Err(refusal),
            Poll::Pending => Ok(()),
        }
    }

    /// Sends a message, sets it aside or skips it. `false` if it must wait, and so must all behind it.
    fn dispatch(&mut self, delivery: &Delivery, recipient: &mut impl Recipient, now: Now) -> bool {
        let message = &delivery.message;
        let progress = self.in_flight.progress(delivery);
        let (name, qos) = match (progress, self.filters.select(message)) {
            (Progress::Sent, _) => {
                self.in_flight.add(delivery);
                return true;
            }
            (Progress::Acknowledged, _) => {
                self.finish(delivery);
                return true;
            }
            (Progress::SentEarlier, Some((name, _))) => (name, Qos::AtLeastOnce),
            (Progress::SentEarlier, None) => (TopicName::both_of(message)[0], Qos::AtLeastOnce),
            (_, Some(selected)) => selected,
            (_, None) => {
                self.pass_over(delivery);
                return true;
            }
        };

        let packet_id = (qos == Qos::AtLeastOnce).then(|| packet_id(message));
        if self.waits_for(packet_id, now)
            || !self.in_flight.has_room()
            || !recipient.has_room(self.in_flight.count())
        {
            return false;
        }
        let is_duplicate = packet_id.is_some() && progress != Progress::Unsent;
        match recipient.send(Publication { topic: name.pieces(), packet_id, is_duplicate, message }) {
            Ok(()) if packet_id.is_some() => self.in_flight.add(delivery),
            Ok(()) => self.finish(delivery),
            // It counts as delivered [MQTT-3.1.2-25].
            Err(cause) => {
                self.reports.too_large(message, &cause);
                self.finish(delivery);
            }
        }
        true
    }

    /// Says whether another message has this packet id.
    fn waits_for(&mut self, packet_id: Option<u16>, now: Now) -> bool {
        let holder = packet_id.and_then(|packet_id| self.in_flight.holder(packet_id));
        let (Some(packet_id), Some(holder)) = (packet_id, holder) else {
            self.packet_id_wait = PacketIdWait::No;
            return false;
        };
        match self.packet_id_wait {
            PacketIdWait::No => {
                self.packet_id_wait = PacketIdWait::ReportAt(now.instant + PACKET_ID_PATIENCE)
            }
            PacketIdWait::ReportAt(time) if now.instant >= time => {
                self.reports.packet_id_in_use(packet_id, holder);
                self.packet_id_wait = PacketIdWait::Reported;
            }
            PacketIdWait::ReportAt(_) | PacketIdWait::Reported => {}
        }
        true
    }

    /// Deals with a message that no filter matches.
    fn pass_over(&mut self, delivery: &Delivery) {
        if self.unmatched.grace_end().is_none() {
            return self.finish(delivery);
        }
        self.unmatched.add(delivery);
        if self.unmatched.are_many() {
            self.cleanup.need();
        }
    }

    fn finish(&mut self, delivery: &Delivery) {
        self.in_flight.forget(&delivery.message);
        self.leases.finished.push(delivery.ack_id);
    }

    /// A kept session with no filter leaves its messages where they are.
    fn wants_messages(&self) -> bool {
        let has_reason = !self.is_durable() || !self.filters.is_empty() || self.in_flight.has_earlier();
        has_reason && !self.is_out_of_leases()
    }

    fn is_out_of_leases(&self) -> bool {
        self.unmatched.count() + self.in_flight.count() + self.leases.fetched.len() >= Consumer::MAX_LEASES
    }

    fn report_leases(&mut self) {
        if self.is_out_of_leases() && !self.filters.is_empty() && !self.has_reported_leases {
            self.has_reported_leases = true;
            self.reports.out_of_leases();
        }
    }

    /// When unmatched messages begin to be skipped. With no filter, they never are.
    fn skips_at(&self) -> Instant {
        match self.unmatched.grace_end() {
            Some(end) if !self.filters.is_empty() => end,
            _ => Instant::NEVER,
        }
    }

    fn start_grace(&mut self, now: Now) {
        if self.is_durable() {
            self.unmatched.start_grace(now.instant);
            self.has_reported_leases = false;
        }
    }

    fn end_grace(&mut self, now: Now) {
        // While the process stood still, a SUBSCRIBE may have come that has not been read yet.
        if self.seat.gateway.has_stalled(now) {
            return self.start_grace(now);
        }
        self.leases.finished.extend(self.unmatched.end_grace());
        self.cleanup = Cleanup::default();
        for filter in self.filters.names() {
            self.cleanup.want(filter);
        }
    }
}

impl Drop for Application {
    fn drop(&mut self) {
        if !self.is_durable() {
            return;
        }
        let seat = self.seat.clone();
        let is_cluster = seat.gateway.cluster.is_some();
        let subscription = self.leases.subscription().clone();
        let leases = mem::replace(&mut self.leases, Leases::new(subscription.clone()));
        let in_flight = mem::take(&mut self.in_flight).into_next(!is_cluster);
        let cleanup = self.unmatched.grace_end().and_then(|end| mem::take(&mut self.cleanup).schedule(end));
        // This comes last and holds the seat, so that a cleanup or a successor finds the messages free.
        let hand_over =
            move || seat.gateway.applications.resumptions.keep(&seat, &subscription, in_flight, cleanup);
        match Handle::try_current() {
            Ok(runtime) if is_cluster && leases.is_fetching() => {
                runtime.spawn(async move {
                    leases.give_back_after_fetch().await;
                    hand_over();
                });
            }
            _ => {
                drop(leases);
                hand_over();
            }
        }
    }
}
