//! The resolver that every query reaches, whichever server the guest named. No name that the guest
//! has made up is forwarded, so no data can leave inside a name.
//!
//! | The query is for | The answer is |
//! |---|---|
//! | `localhost`, or a name below it | Loopback |
//! | An IPv4 address | A made-up address, even for a denied name, so that the proxy can tell the guest the reason |
//! | SRV, TXT or MX records of a name that a rule lists exactly | The real records |
//! | Anything else | Empty |

mod message;

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result};
use hickory_proto::{
    op::ResponseCode,
    rr::{RData, RecordType},
};
use paddock_protocol::{
    event::{Detail, Dns},
    policy::{Destination, Hostname, Verdict},
    run::LIMITS_HOST,
    text::printable,
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};

use self::message::MAX_DATAGRAM;
pub use self::message::{Answer, Question, Transport};
use super::{session::Session, sockets::accept};
use crate::lock;

const MAX_TCP_CLIENTS: usize = 32;
const TCP_IDLE: Duration = Duration::from_secs(10);
/// How many of a guest's UDP queries may wait for the host's resolvers.
const MAX_FORWARDED: usize = 32;
/// Shorter than the 5 s for which a guest's resolver waits.
const FORWARD_TIMEOUT: Duration = Duration::from_secs(4);

enum Plan {
    Answer(Answer),
    /// Ask the host's resolvers about this name.
    Forward(Hostname),
}

pub(super) async fn serve_udp(session: Arc<Session>, socket: UdpSocket) {
    let socket = Arc::new(socket);
    let permits = Arc::new(Semaphore::new(MAX_FORWARDED));
    let mut query = vec![0; MAX_DATAGRAM];
    loop {
        session.admit_events(1).await;
        let Ok((length, guest)) = socket.recv_from(&mut query).await else { continue };
        let Some((question, plan)) = take_query(&session, &query[..length]) else { continue };
        let is_forwarded = matches!(plan, Plan::Forward(_));
        let socket = socket.clone();
        let session_handle = session.clone();
        let reply = async move {
            if let Some(response) = respond(&session_handle, &question, plan, Transport::Udp).await
            {
                let _ = socket.send_to(&response, guest).await;
            }
        };
        if !is_forwarded {
            reply.await;
        } else if let Ok(permit) = permits.clone().try_acquire_owned() {
            session.spawn(async move {
                reply.await;
                drop(permit);
            });
        }
    }
}

pub(super) async fn serve_tcp(session: Arc<Session>, listener: TcpListener) {
    let permits = Arc::new(Semaphore::new(MAX_TCP_CLIENTS));
    while let Ok(permit) = permits.clone().acquire_owned().await {
        let mut stream = accept(&listener).await;
        let session_handle = session.clone();
        session.spawn(async move {
            while let Ok(Ok(())) = timeout(TCP_IDLE, answer_on(&session_handle, &mut stream)).await
            {
            }
            drop(permit);
        });
    }
}

async fn answer_on(session: &Session, stream: &mut TcpStream) -> Result<()> {
    let length = usize::from(stream.read_u16().await?);
    let mut query = vec![0; if length > MAX_DATAGRAM { 0 } else { length }];
    stream.read_exact(&mut query).await?;
    session.admit_events(1).await;
    let (question, plan) = take_query(session, &query).context("not a query")?;
    let response = respond(session, &question, plan, Transport::Tcp).await.context("no answer")?;
    Ok(stream.write_all(&[&(response.len() as u16).to_be_bytes(), &response[..]].concat()).await?)
}

/// Decides on a query, and records it. `None` if the bytes are no DNS message.
fn take_query(session: &Session, query: &[u8]) -> Option<(Question, Plan)> {
    let question = Question::parse(query);
    let mut event = Dns {
        destination: String::new(),
        query: "malformed".to_owned(),
        verdict: Verdict::Denied,
        rule: None,
    };
    let mut plan = Plan::Answer(Err(ResponseCode::Refused));
    if let Some((text, kind)) = question.as_ref().and_then(Question::subject) {
        event.destination = printable(text.trim_end_matches('.'));
        event.query = kind.to_string();
        plan = match text.parse() {
            Ok(name) => decide(session, name, kind, &mut event),
            Err(_) => Plan::Answer(Err(ResponseCode::NXDomain)),
        };
    }
    session.record(Detail::Dns(event));
    Some((question?, plan))
}

fn decide(session: &Session, name: Hostname, kind: RecordType, event: &mut Dns) -> Plan {
    event.destination = name.to_string();
    if name.as_str().rsplit('.').next() == Some("localhost") {
        event.verdict = Verdict::Allowed;
        return Plan::Answer(Ok(match kind {
            RecordType::A => vec![RData::A(Ipv4Addr::LOCALHOST.into())],
            RecordType::AAAA => vec![RData::AAAA(Ipv6Addr::LOCALHOST.into())],
            _ => Vec::new(),
        }));
    }
    let rules = session.rules();
    let policy = &rules.spec.policy;
    if matches!(kind, RecordType::SRV | RecordType::TXT | RecordType::MX)
        && let Some(rule) = policy.rule_for_records(&name)
    {
        event.rule = Some(rule.to_string());
        if !session.spool.has_room() {
            return Plan::Answer(Err(ResponseCode::ServFail));
        }
        event.verdict = Verdict::Allowed;
        return Plan::Forward(name);
    }
    (event.verdict, event.rule) = match name.as_str() {
        LIMITS_HOST => (Verdict::Allowed, None),
        _ => policy.decide(&Destination::Name(name.clone()), None).summary(),
    };
    Plan::Answer(Ok(match kind {
        RecordType::A => vec![RData::A(lock(&session.names).address_for(&name).into())],
        // The name exists and has no record of this type, which sends clients on to `A`.
        _ => Vec::new(),
    }))
}

async fn respond(
    session: &Session,
    question: &Question,
    plan: Plan,
    transport: Transport,
) -> Option<Vec<u8>> {
    let answer = match plan {
        Plan::Answer(answer) => answer,
        Plan::Forward(name) => {
            let (_, kind) = question.subject()?;
            let records = timeout(FORWARD_TIMEOUT, session.upstream.records(&name, kind)).await;
            records.unwrap_or(Err(ResponseCode::ServFail))
        }
    };
    question.respond(answer, transport)
}
