//! What the egress process is told of one session.

use std::{collections::BTreeMap, net::IpAddr};

use paddock_protocol::{
    host_link::Spec,
    policy::{Denial, Destination, Rule, Widening},
    secret::{Binding, SecretValue, SecretValues},
};
use serde::{Deserialize, Serialize};

use super::error::ProxyError;

#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub spec: Spec,
    pub values: SecretValues,
    /// By the secret's name, the token that each renewal has replaced. Such a token is still valid for a while, so
    /// it must stay out of responses.
    #[serde(skip)]
    pub replaced: BTreeMap<String, SecretValue>,
}

impl Rules {
    pub fn new(spec: Spec, values: SecretValues) -> Self {
        Self { spec, values, replaced: BTreeMap::new() }
    }

    pub fn bindings<'a>(
        &'a self,
        destination: &'a Destination,
        port: u16,
    ) -> impl Iterator<Item = &'a Binding> {
        self.spec.secrets.iter().filter(move |binding| binding.covers(destination, port))
    }

    /// Whether a connection that is allowed may carry anything, so that no request needs reading.
    pub fn is_open(&self, destination: &Destination, port: u16) -> bool {
        self.spec.policy.is_open(destination, port)
            && self.host_inspection_reason(destination, port).is_none()
    }

    /// Like [`Self::is_open`], for a connection that a person has approved.
    pub fn is_open_once_approved(&self, destination: &Destination, port: u16) -> bool {
        self.spec.policy.is_open_once_approved(destination, port)
            && self.host_inspection_reason(destination, port).is_none()
    }

    /// Whether a secret of the destination needs a token that the server has yet to send, or to fail to get.
    pub fn awaits_token(&self, destination: &Destination, port: u16) -> bool {
        let mut renewals = self.bindings(destination, port).filter_map(|it| it.renewal.as_ref());
        renewals.any(|renewal| renewal.failure.is_none() && !renewal.is_valid())
    }

    /// Names what needs each request to the destination to be read.
    pub fn inspection_reason(&self, destination: &Destination, port: u16) -> Option<String> {
        self.host_inspection_reason(destination, port)
            .or_else(|| self.spec.policy.inspection_reason(destination, port))
    }

    /// Like [`Self::inspection_reason`], for the reasons that the policy does not know of.
    fn host_inspection_reason(&self, destination: &Destination, port: u16) -> Option<String> {
        let secret = self.bindings(destination, port).next();
        (secret.map(|binding| format!("the secret {}", binding.name)))
            .or_else(|| self.meters(destination, port).then(|| "the meter".to_owned()))
    }

    pub fn passes_through(&self, destination: &Destination, port: u16) -> bool {
        self.spec.policy.passes_through(destination, port) && self.is_open(destination, port)
    }

    /// Whether requests to the destination may be calls to a model.
    pub fn has_models(&self, destination: &Destination, port: u16) -> bool {
        self.spec.policy.grants.has_models_at(destination, port) || self.must_meter(destination)
    }

    /// Fails if `deny` names any of the addresses that a name has led to.
    pub fn check_addresses(&self, addresses: &[IpAddr], port: u16) -> Result<(), Denial> {
        let decide = |address: &IpAddr| self.spec.policy.decide_address(*address, port);
        addresses.iter().try_for_each(|address| decide(address).enforce().map(drop))
    }

    /// What a person can do about an error, if anything.
    pub fn remedy(
        &self,
        error: &ProxyError,
        destination: &Destination,
        port: u16,
    ) -> Option<String> {
        let widening = match error {
            ProxyError::Denied(denial) => denial.widening()?,
            ProxyError::Distrusted(_) | ProxyError::Tls(_) => {
                let obstacle = self.spec.policy.passthrough_obstacle(destination, port);
                if obstacle.is_some() || self.host_inspection_reason(destination, port).is_some() {
                    return None;
                }
                Widening::Passthrough(Rule::for_connection(&destination.to_string(), port).ok()?)
            }
            ProxyError::Refused(_) | ProxyError::Failed(_) | ProxyError::Broken(_) => return None,
        };
        Some(self.remedy_for(&widening))
    }

    pub fn is_sealed(&self) -> bool {
        self.spec.run.as_ref().is_some_and(|run| run.is_sealed)
    }

    /// A builder that works for a run installs its dependencies, under the run's rules.
    pub fn builds_template(&self) -> bool {
        self.spec.is_builder && self.spec.run.is_none()
    }

    pub fn remedy_for(&self, widening: &Widening) -> String {
        let name = self.spec.name.as_str();
        if self.builds_template() {
            format!("add to the template's file: {}", paddock_text::template_key(widening))
        } else if self.is_sealed() {
            format!("paddock resume {name}")
        } else {
            widening.command(name)
        }
    }

    /// Whether no call to the destination may pass unread, as in a run or under a budget.
    pub fn must_meter(&self, destination: &Destination) -> bool {
        let is_runs = self.spec.spending.prices.is_none();
        self.has_price(destination) && (is_runs || self.spec.spending_limit().is_some())
    }

    /// Where the meter only counts, it gives way to `passthrough`.
    pub fn meters(&self, destination: &Destination, port: u16) -> bool {
        self.must_meter(destination)
            || (self.has_price(destination) && !self.spec.policy.passes_through(destination, port))
    }

    pub fn has_price(&self, destination: &Destination) -> bool {
        self.spec.prices().is_some_and(|prices| prices.meters(destination))
    }

    /// A supervisor that has restarted with the server away has no values to give.
    pub fn keep_values_of(&mut self, older: &Self) {
        for Binding { name, version, renewal, .. } in &self.spec.secrets {
            self.values.extend(older.values.get(version).map(|value| (*version, value.clone())));
            let before =
                older.spec.secrets.iter().find(|it| it.name == *name && it.version != *version);
            let replaced =
                before.and_then(|it| older.values.get(&it.version)).or(older.replaced.get(name));
            self.replaced.extend(
                replaced.filter(|_| renewal.is_some()).map(|it| (name.clone(), it.clone())),
            );
        }
    }
}
