//! The two nftables tables. Each is replaced whole, and no other table is touched.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use nftables::{
    batch::Batch,
    expr::{
        CT, Expression, Fib, FibFlag, FibResult, Meta, MetaKey, NamedExpression, Payload,
        PayloadField, Prefix,
    },
    schema::{Chain, NfListObject, Rule, Table},
    stmt::{Limit, Log, Match, NAT, Operator, Reject, RejectType, Statement},
    types::{NfChainPolicy, NfChainType, NfFamily, NfHook},
};
use paddock_trust::address::SPECIAL_RANGES;

use super::{DNS_PORT, PROXY_PORT, SETUP_TIMEOUT};
use crate::{
    config,
    platform::programs::{Started, command},
};

pub(super) const TABLE: &str = "paddock";
pub const LOG_GROUP: u16 = 1;
/// Connections and DNS queries a second from one VM, which also bounds the VM's share of conntrack.
const NEW_FLOWS_PER_SECOND: u32 = 1000;

type Step = Statement<'static>;
const ACCEPT: Step = Statement::Accept(None);
const DROP: Step = Statement::Drop(None);
const REJECT: Step = Statement::Reject(None);
const RESET: Step =
    Statement::Reject(Some(Reject { _type: Some(RejectType::TCPReset), expr: None }));

/// What the host's table lets the egress process reach.
pub struct EgressGuard {
    pub uid: u32,
    pub network: config::Egress,
    /// The address of `network.proxy`.
    pub proxy: Option<SocketAddr>,
}

pub(super) fn nft() -> Result<Started> {
    Started::new(command("nft").args(["--json", "--file", "-"]))
}

/// In a VM's namespace: DNS and TCP go to the listeners, and the rest is logged and rejected.
pub(super) fn for_vm() -> Result<Vec<u8>> {
    let ipv4 = || meta(MetaKey::Nfproto, "ipv4");
    let tcp = || meta(MetaKey::L4proto, "tcp");
    let dns = |protocol| is(field(protocol, "dport"), Expression::Number(DNS_PORT.into()));
    let neighbour =
        |kind: &'static str| is(field("icmpv6", "type"), Expression::String(kind.into()));
    let redirect = |port: u16| {
        let port = Some(Expression::Number(port.into()));
        Statement::Redirect(Some(NAT { addr: None, family: None, port, flags: None }))
    };
    let log = || Statement::Log(Some(Log::new(Some(LOG_GROUP.into()))));
    let within_rate = || {
        Statement::Limit(Limit {
            rate: NEW_FLOWS_PER_SECOND,
            per: Some("second".into()),
            burst: Some(2 * NEW_FLOWS_PER_SECOND),
            rate_unit: None,
            burst_unit: None,
            inv: None,
        })
    };

    let mut table = new_table();
    // After connection tracking (-200), and before the redirect rewrites the destination (-100).
    let filter = (NfChainType::Filter, NfHook::Prerouting, -150, NfChainPolicy::Drop);
    let rules = [
        vec![connection("established"), ACCEPT],
        // The guest's kernel saying that a late answer has no reader.
        vec![connection("related"), DROP],
        vec![tcp(), connection("invalid"), RESET],
        vec![ipv4(), tcp(), within_rate(), ACCEPT],
        vec![ipv4(), dns("udp"), within_rate(), ACCEPT],
        vec![neighbour("nd-neighbor-solicit"), ACCEPT],
        vec![neighbour("nd-neighbor-advert"), ACCEPT],
        // Router solicitations and the like, which every kernel sends by itself.
        vec![to("ff02::/16".parse()?), DROP],
        vec![tcp(), log(), RESET],
        vec![log(), REJECT],
    ];
    add_chain(&mut table, "admit", filter, rules);

    let nat = (NfChainType::NAT, NfHook::Prerouting, -100, NfChainPolicy::Accept);
    let rules = [
        vec![ipv4(), dns("udp"), redirect(DNS_PORT)],
        vec![ipv4(), dns("tcp"), redirect(DNS_PORT)],
        vec![ipv4(), tcp(), redirect(PROXY_PORT)],
    ];
    add_chain(&mut table, "to_listeners", nat, rules);
    Ok(serde_json::to_vec(&table.to_nftables())?)
}

/// In the host's namespace: the address guard again, in case the egress process is subverted. The
/// table applies to that process's uid and nothing else.
pub async fn guard_egress(guard: &EgressGuard) -> Result<()> {
    let egress =
        || is(NamedExpression::Meta(Meta { key: MetaKey::Skuid }), Expression::Number(guard.uid));
    let address = |address: &IpAddr| to(IpNet::from(*address));
    let mut rules = Vec::new();
    for resolver in &guard.network.resolvers {
        for protocol in ["udp", "tcp"] {
            let dns = is(field(protocol, "dport"), Expression::Number(DNS_PORT.into()));
            rules.push(vec![egress(), address(resolver), dns, ACCEPT]);
        }
    }
    if let Some(proxy) = guard.proxy {
        let port = is(field("tcp", "dport"), Expression::Number(proxy.port().into()));
        rules.push(vec![egress(), address(&proxy.ip()), port, ACCEPT]);
    }
    let network = &guard.network;
    rules.extend(network.forbid_ranges.iter().map(|range| vec![egress(), to(*range), REJECT]));
    // Only the egress process knows whose connection it is making.
    let permitted = network.permit_ranges.iter().chain(network.team_ranges.all());
    rules.extend(permitted.map(|range| vec![egress(), to(*range), ACCEPT]));
    rules.extend(SPECIAL_RANGES.iter().map(|range| vec![egress(), to(*range), REJECT]));
    rules.extend(network.own_addresses.iter().map(|own| vec![egress(), address(own), REJECT]));
    let route = Fib { result: FibResult::Type, flags: HashSet::from([FibFlag::Daddr]) };
    let local = is(NamedExpression::Fib(route), Expression::String("local".into()));
    rules.push(vec![egress(), local, REJECT]);

    let mut table = new_table();
    let output = (NfChainType::Filter, NfHook::Output, 0, NfChainPolicy::Accept);
    add_chain(&mut table, "egress", output, rules);
    apply(table).await.context("cannot load the host's firewall table")
}

pub async fn remove_egress_guard() -> Result<()> {
    apply(without_table()).await
}

async fn apply(batch: Batch<'static>) -> Result<()> {
    nft()?.finish(&serde_json::to_vec(&batch.to_nftables())?, SETUP_TIMEOUT).await.map(drop)
}

fn our_table() -> NfListObject<'static> {
    NfListObject::Table(Table { family: NfFamily::INet, name: TABLE.into(), handle: None })
}

fn without_table() -> Batch<'static> {
    let mut batch = Batch::new();
    // Deleting a table that does not exist is an error, and adding a table that exists is not.
    batch.add(our_table());
    batch.delete(our_table());
    batch
}

fn new_table() -> Batch<'static> {
    let mut batch = without_table();
    batch.add(our_table());
    batch
}

fn add_chain(
    batch: &mut Batch<'static>,
    name: &'static str,
    (kind, hook, priority, policy): (NfChainType, NfHook, i32, NfChainPolicy),
    rules: impl IntoIterator<Item = Vec<Step>>,
) {
    batch.add(NfListObject::Chain(Chain {
        family: NfFamily::INet,
        table: TABLE.into(),
        name: name.into(),
        _type: Some(kind),
        hook: Some(hook),
        prio: Some(priority),
        policy: Some(policy),
        ..Chain::default()
    }));
    for steps in rules {
        batch.add(NfListObject::Rule(Rule {
            family: NfFamily::INet,
            table: TABLE.into(),
            chain: name.into(),
            expr: steps.into(),
            ..Rule::default()
        }));
    }
}

fn is(left: NamedExpression<'static>, right: Expression<'static>) -> Step {
    Statement::Match(Match { left: Expression::Named(left), right, op: Operator::EQ })
}

fn field(protocol: &'static str, field: &'static str) -> NamedExpression<'static> {
    let field = PayloadField { protocol: protocol.into(), field: field.into() };
    NamedExpression::Payload(Payload::PayloadField(field))
}

fn meta(key: MetaKey, value: &'static str) -> Step {
    is(NamedExpression::Meta(Meta { key }), Expression::String(value.into()))
}

fn connection(state: &'static str) -> Step {
    let key = NamedExpression::CT(CT { key: "state".into(), family: None, dir: None });
    let state = Expression::String(state.into());
    Statement::Match(Match { left: Expression::Named(key), right: state, op: Operator::IN })
}

fn to(range: IpNet) -> Step {
    let addr = Box::new(Expression::String(range.network().to_string().into()));
    let prefix = NamedExpression::Prefix(Prefix { addr, len: range.prefix_len().into() });
    let protocol = if range.addr().is_ipv4() { "ip" } else { "ip6" };
    is(field(protocol, "daddr"), Expression::Named(prefix))
}
