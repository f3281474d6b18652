//! A change to a retained message, a scheduled message or a session's note is undone if the store refuses it.

use super::super::session::FOR_EVER;
use super::*;
use crate::message::RETAIN;

impl Rig {
    /// Retains a message for a topic, or with no `body` removes the one that is retained.
    fn retain(&mut self, client: ClientId, topic: &str, sequence: u64, body: &[u8]) {
        let sample = Message::sample(&Address::new(Kind::Topic, topic), sequence, &[(RETAIN, "true")]);
        self.send_message(client, Message { body: body.into(), ..sample }.into());
    }

    /// The bodies that a new subscriber is given.
    fn retained(&mut self, topic: &str) -> Vec<Vec<u8>> {
        let (client, addresses) = (self.connect(), vec![Address::new(Kind::Topic, topic).into()]);
        let id = self.subscribe_on(client, Subscribe { addresses, ..Subscribe::default() }).unwrap();
        self.engine.begin_replay(Subscriber { client, id });
        let events = self.events(client);
        self.engine.disconnect(client);
        let body = |event| if let Event::Message(it) = event { Some(it.message.body.to_vec()) } else { None };
        events.into_iter().filter_map(body).collect()
    }

    /// Checks that a restart would find what the shelves hold, and that the tenant is charged for exactly that.
    #[track_caller]
    fn check_shelves(&self, case: &str) {
        let mut shelved = Vec::new();
        for (id, shelf) in &self.engine.shelves.all {
            shelved.extend(shelf.slots.values().map(|it| (*id, it.key.unwrap(), it.message.sequence)));
        }
        shelved.sort_unstable();
        assert_eq!(shelved, Vec::from_iter(self.disk.iter().map(|((id, key), it)| (*id, *key, it.sequence))), "{case}");
        let (bytes, account) = (self.disk.values().map(|it| it.size()).sum(), &self.engine.accounts[0]);
        assert_eq!([account.shelved, account.usage.bytes.get() as usize, account.writing], [bytes, bytes, 0], "{case}");
    }

    /// Connects with a client id, and gives the notes of its session.
    fn resume(&mut self, client_id: &str) -> (ClientId, Vec<(String, Vec<u8>)>) {
        let client = self.connect_as("acme", Some(client_id));
        let request = SessionRequest { is_clean: false, expiry: FOR_EVER, will: None };
        let notes = self.engine.open_session(client, request).unwrap().unwrap_or_default();
        self.run_out(client);
        (client, notes.into_iter().map(|note| (note.name.to_string(), note.value.unwrap().to_vec())).collect())
    }

    /// Changes a note in a batch of its own, and checks that the client is told whether that `fits`.
    fn note(&mut self, client: ClientId, name: &str, value: Option<&[u8]>, fits: bool) {
        self.engine.apply_note(client, &Note { name: name.into(), value: value.map(Into::into), is_limited: true });
        self.engine.reply(client, Some("1".into()), Ok(()));
        self.step(true);
        self.step(fits);
        assert_eq!(Vec::from_iter(outcomes(&self.run_out(client))), [(1, fits)]);
    }
}

#[test]
fn a_retained_message_stays_if_its_replacement_or_its_removal_is_refused() {
    let mut rig = Rig::new();
    let client = rig.connect();
    for (body, fits, left) in [
        ("a", false, None),
        ("b", true, Some("b")),
        ("c", false, Some("b")),
        ("", false, Some("b")),
        ("d", true, Some("d")),
        ("", true, None),
    ] {
        rig.retain(client, "T.acme.t", 1, body.as_bytes());
        rig.step(true);
        rig.step(fits);
        assert_eq!(Vec::from_iter(outcomes(&rig.run_out(client))), [(1, fits)]);
        assert_eq!(rig.retained("T.acme.t"), Vec::from_iter(left.map(str::as_bytes)));
        rig.check_shelves(body);
    }
}

#[test]
fn a_confirmed_removal_stands_when_the_changes_before_it_are_refused_in_different_batches() {
    let mut rig = Rig::new();
    let [first, second, last] = [(); 3].map(|()| rig.connect());
    rig.retain(first, "T.acme.t", 1, b"old");
    rig.run_out(first);
    rig.retain(second, "T.acme.other", 2, b"other");
    rig.step(true);
    for (client, body) in [(first, ""), (second, "new"), (last, "")] {
        rig.retain(client, "T.acme.t", 3, body.as_bytes());
    }
    [second, first].into_iter().for_each(|client| rig.step_refusing(|owner| owner == Owner::Client(client)));
    assert_eq!(Vec::from_iter(outcomes(&rig.run_out(last))), [(3, true)]);
    assert!(rig.retained("T.acme.t").is_empty() && rig.disk.is_empty());
    rig.check_shelves("removal");
}

#[test]
fn a_topic_retains_the_last_message_that_was_confirmed_whichever_clients_are_refused() {
    let topics = ["T.acme.a", "T.acme.b"];
    for seed in 0..500 {
        let (mut rig, mut rng) = (Rig::with_bodies(1), fastrand::Rng::with_seed(seed));
        let clients = [(); 3].map(|()| rig.connect());
        let mut sent = Vec::new();
        for _ in 0..rng.usize(..40) {
            if rng.u8(..3) > 0 {
                let (topic, sequence) = (rng.choice(topics).unwrap(), sent.len() as u64);
                let body = if rng.u8(..4) == 0 { Vec::new() } else { vec![sequence as u8] };
                rig.retain(rng.choice(clients).unwrap(), topic, sequence, &body);
                sent.push((topic, body));
            } else {
                let refused: Vec<_> = clients.into_iter().filter(|_| rng.u8(..3) == 0).map(Owner::Client).collect();
                rig.engine.commons.set_store(StoreState { is_full: !refused.is_empty(), ..StoreState::default() });
                rig.engine.set_clock(rig.engine.now + rng.u64(..2000));
                rig.step_refusing(|owner| refused.contains(&owner));
            }
        }
        let answers: Vec<_> = clients.into_iter().flat_map(|client| rig.run_out(client)).collect();
        let confirmed: BTreeSet<_> = outcomes(&answers).filter(|(_, ok)| *ok).map(|(at, _)| at as usize).collect();
        for topic in topics {
            let last = confirmed.iter().map(|at| &sent[*at]).rfind(|(to, _)| *to == topic);
            let expected = Vec::from_iter(last.map(|(_, body)| body.clone()).filter(|body| !body.is_empty()));
            assert_eq!(rig.retained(topic), expected, "seed {seed}");
        }
        rig.check_shelves(&format!("seed {seed}"));
    }
}

#[test]
fn a_scheduled_message_is_delivered_once_if_it_was_confirmed_however_often_its_release_is_refused() {
    for seed in 0..100 {
        let (mut rig, mut rng) = (Rig::with_bodies(1), fastrand::Rng::with_seed(seed));
        let (producer, reader) = (rig.connect(), rig.subscribe(Subscribe::default()));
        let (mut due, mut delivered) = (Vec::new(), Vec::new());
        for _ in 0..100 {
            match rng.u8(..10) {
                0..3 => {
                    let delay = rng.u64(1..30);
                    let headers = [("AMQ_SCHEDULED_DELAY", &*delay.to_string())];
                    let sample = Message::sample(&rig.queue, due.len() as u64, &headers);
                    rig.send_message(producer, Message { persistent: true, received: rig.engine.now, ..sample }.into());
                    due.push(rig.engine.now + delay);
                }
                3..6 => {
                    rig.engine.set_clock(rig.engine.now + rng.u64(..20));
                    assert!(rig.engine.send_due().is_empty());
                }
                step => rig.step(step < 9),
            }
            delivered.extend(sequences(&rig.events(reader)));
            assert!(delivered.iter().all(|at| due[*at as usize] <= rig.engine.now), "seed {seed}");
        }
        let answers = rig.run_out(producer);
        rig.engine.set_clock(rig.engine.now + 30);
        rig.engine.send_due();
        delivered.extend(sequences(&rig.run_out(reader)));
        delivered.sort_unstable();
        let confirmed: Vec<_> = outcomes(&answers).filter(|(_, ok)| *ok).map(|(sequence, _)| sequence).collect();
        assert_eq!(delivered, confirmed, "seed {seed}");
        assert!(rig.disk.is_empty(), "seed {seed}");
        rig.check_shelves(&format!("seed {seed}"));
    }
}

#[test]
fn a_session_resumes_with_the_notes_that_were_stored() {
    let mut rig = Rig::new();
    let (client, _) = rig.resume("c");
    for name in ["kept", "replaced", "removed"] {
        rig.note(client, name, Some(b"old"), true);
    }
    rig.note(client, "kept", Some(b"new"), false);
    rig.note(client, "kept", None, false);
    rig.note(client, "never", Some(b"new"), false);
    rig.note(client, "replaced", Some(b"new"), true);
    rig.note(client, "removed", None, true);
    rig.engine.disconnect(client);
    assert_eq!(rig.resume("c").1, [("kept".into(), b"old".into()), ("replaced".into(), b"new".into())]);
    rig.check_shelves("notes");
}

#[test]
fn a_shared_subscription_is_wanted_for_as_long_as_a_stored_note_names_it() {
    let mut rig = Rig::new();
    let (name, [first, second]) = (format!("{SHARED_DURABLE}g"), ["a", "b"].map(|id| rig.resume(id).0));
    let durable = DurableName::new("acme", "", &name);
    for (at, (client, is_joining, fits, is_wanted)) in [
        (first, true, false, false),
        (first, true, true, true),
        (first, true, false, true),
        (second, true, true, true),
        (second, false, false, true),
        (second, false, true, true),
        (first, false, true, false),
    ]
    .into_iter()
    .enumerate()
    {
        rig.note(client, &name, is_joining.then_some(b"filter"), fits);
        let is_given_up = std::mem::take(&mut rig.engine.deferred.unwanted).contains(&durable);
        assert_eq!((rig.engine.is_wanted(&durable), is_given_up), (is_wanted, !is_wanted), "change {at}");
    }
}
