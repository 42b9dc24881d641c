//! Where a push subscription may be aimed.

use std::net::{IpAddr, Ipv4Addr};
use std::sync::Arc;

use url::{Host, Url};
use weirgate_topics::{Push, Subscription};

use crate::{Caller, Gateway, Permission, Refusal};

#[derive(Clone, Debug)]
pub struct NewPush {
    pub endpoint: String,
    /// Sent with each request as `authorization: Bearer …`, and never shown again.
    pub bearer_secret: Option<String>,
}

impl NewPush {
    /// A host name is checked again each time it is resolved, by whoever sends the request.
    pub(super) fn check(self, caller: &Caller, project: &str) -> Result<Push, Refusal> {
        caller.require(Permission::Push, project, None)?;
        let invalid = |rule| Refusal::invalid("pushConfig.pushEndpoint", rule);
        let url = Url::parse(&self.endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https") && url.as_str().len() <= 2048);
        let url = url.ok_or_else(|| invalid("must be an http or https URL of at most 2048 bytes"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err(invalid("must hold no user name or password. Use the bearer-secret attribute"));
        }
        let is_public = match url.host() {
            Some(Host::Ipv4(address)) => is_public_address(address.into()),
            Some(Host::Ipv6(address)) => is_public_address(address.into()),
            Some(Host::Domain(name)) => name.trim_end_matches('.').rsplit('.').next() != Some("localhost"),
            None => false,
        };
        if !is_public {
            caller.require_owner("aim a push subscription at a loopback, private or link-local address")?;
        }
        if self
            .bearer_secret
            .as_ref()
            .is_some_and(|secret| secret.len() > 4096 || !secret.bytes().all(|byte| byte.is_ascii_graphic()))
        {
            return Err(Refusal::invalid(
                "The bearer-secret attribute",
                "must be at most 4096 printable ASCII characters, with no space",
            ));
        }
        Ok(Push {
            endpoint: self.endpoint,
            bearer_secret: self.bearer_secret,
            may_be_private: caller.is_owner(),
        })
    }
}

/// Whether an address is on the internet, rather than on this machine or the networks around it.
pub fn is_public_address(address: IpAddr) -> bool {
    let v6 = match address.to_canonical() {
        IpAddr::V4(v4) => {
            let is_reserved = matches!(
                v4.octets(),
                [0 | 224.., ..] | [100, 64..128, ..] | [192, 0, 0, _] | [198, 18..20, ..]
            );
            return !(v4.is_loopback() || v4.is_private() || v4.is_link_local() || is_reserved);
        }
        IpAddr::V6(v6) => v6,
    };
    let carried = |high: u16, low: u16| {
        is_public_address(Ipv4Addr::from_bits(u32::from(high) << 16 | u32::from(low)).into())
    };
    match v6.segments() {
        // NAT64 and 6to4 lead to the IPv4 address that they carry; Teredo hides it.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => carried(high, low),
        [0x2001, 0, ..] => false,
        [first, ..] => (0x2000..0x4000).contains(&first),
    }
}

impl Gateway {
    /// Those that this node pushes. In a cluster one node pushes them all, which keeps them in order.
    pub fn push_subscriptions(&self) -> Vec<Arc<Subscription>> {
        self.topics
            .subscriptions("projects/")
            .into_iter()
            .filter(|subscription| self.is_first_node() && subscription.settings().push.is_some())
            .collect()
    }

    /// Ready once the push subscriptions may have changed. It is for one waiter, who misses no change.
    pub async fn push_subscriptions_changed(&self) {
        self.subscriptions_changed.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_internet_addresses_are_public() {
        let private = "127.0.0.1 127.9.9.9 0.0.0.0 10.1.2.3 172.16.0.1 172.31.255.255 192.168.1.1 169.254.169.254 100.64.0.1 \
                       198.18.0.1 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ff02::1 ::ffff:10.0.0.1 ::10.0.0.1 \
                       64:ff9b::a9fe:a9fe 64:ff9b:1::1 2002:7f00:1:: 2001::1";
        let public = "203.0.114.1 172.32.0.1 100.128.0.1 2a00::1 ::ffff:203.0.114.1 64:ff9b::cb00:7201";
        for (addresses, expected) in [(private, false), (public, true)] {
            for address in addresses.split_whitespace() {
                assert_eq!(is_public_address(address.parse().unwrap()), expected, "{address}");
            }
        }
    }
}
