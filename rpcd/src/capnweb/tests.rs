use std::task::{Poll, Waker};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn session(messages: &[&str]) -> Session {
    let mut session = Session::new(|path| path.len() <= 1);
    messages.iter().for_each(|message| session.receive(message).unwrap());
    session
}

fn sent(session: &mut Session) -> Vec<String> {
    std::iter::from_fn(|| session.next_message()).map(|m| String::from_utf8(m).unwrap()).collect()
}

/// Every method returns its first argument.
fn echo(session: &mut Session) {
    while let Some(mut call) = session.next_call() {
        session.finish(call.id, Ok(call.args.pop().unwrap_or_default()));
    }
}

#[test]
fn values_come_back_as_they_went() {
    let values = [
        r#"{"a":[[1,-1.5,null,true,"é\n"]],"b":[[]],"c":["undefined"]}"#,
        r#"[[["inf"],["-inf"],["nan"],9007199254740991,1e+300]]"#,
        r#"[[["bytes",""],["bytes","AA"],["bytes","AAA"],["bytes","AAAA"]]]"#,
        r#"["error","Error","why"]"#,
    ];
    for value in values {
        let mut session = session(&[&format!(r#"["stream",{value}]"#)]);
        assert_eq!(sent(&mut session), [format!(r#"["resolve",1,{value}]"#)]);
    }
}

#[test]
fn an_expression_waits_for_results_that_are_already_released() {
    let mut session = session(&[
        r#"["push",["pipeline",0,["f"],[{"list":[[5,6]]}]]]"#,
        r#"["stream",["pipeline",0,["f"],[["import",0,["g"],[["pipeline",1,["list",1]]]]]]]"#,
        r#"["release",1,1]"#,
    ]);
    echo(&mut session);
    assert_eq!(sent(&mut session), [r#"["resolve",2,6]"#]);
    assert_eq!(session.held_bytes, 0);
}

#[test]
fn results_cannot_be_built_up_past_the_limits() {
    for (shape, refusal) in [("[[@,@]]", "over 96 MiB"), ("[[@]]", "nested over 128")] {
        let mut session = session(&[&format!(r#"["push","{}"]"#, "x".repeat(100_000))]);
        for id in 1..200 {
            let value = shape.replace('@', &format!(r#"["pipeline",{id}]"#));
            session.receive(&format!(r#"["push",{value}]"#)).unwrap();
        }
        session.receive(r#"["pull",200]"#).unwrap();
        assert!(sent(&mut session)[0].contains(refusal));
    }
}

#[test]
fn one_result_cannot_fill_the_outbox_through_many_waiters() {
    let large = "x".repeat(4 << 20);
    for outcome in [Ok(large.as_str().into()), Err(Error::new(&large))] {
        let mut session = session(&[r#"["push",["pipeline",0,["f"],[]]]"#]);
        (0..200).for_each(|_| session.receive(r#"["stream",["pipeline",1]]"#).unwrap());
        let call = session.next_call().unwrap();
        session.finish(call.id, outcome);
        let answers = sent(&mut session);
        assert!(answers.len() == 200 && answers.concat().len() < 100 << 20);
    }
}

#[test]
fn input_pauses_while_answers_are_not_taken() {
    let mut session = session(&[]);
    let messages = (0..1_000_000).take_while(|_| {
        session.receive(r#"["stream",1]"#).unwrap();
        session.wants_input()
    });
    assert!(messages.count() < 100_000);
    sent(&mut session);
    assert!(session.wants_input());
}

#[test]
fn a_stream_stops_at_its_window_and_goes_on_at_an_answer() {
    let mut session = session(&[r#"["stream",["pipeline",0,["f"],[]]]"#]);
    let call = session.next_call().unwrap();
    session.finish(call.id, Ok(Value::Source(Source::new(|pipe| assert_eq!(pipe, 1)))));
    let item = Value::from("x".repeat(100_000));
    let fill = |session: &mut Session| {
        let mut writes = 0;
        while session.poll_window(1, Waker::noop()).is_ready() {
            session.write(1, &item);
            writes += 1;
        }
        writes
    };
    assert_eq!(fill(&mut session), 3);
    session.receive(r#"["resolve",2,["undefined"]]"#).unwrap();
    assert_eq!(fill(&mut session), 2);
}

#[test]
fn only_streams_that_are_open_count_towards_the_limit() {
    let mut session = session(&[]);
    let open = |session: &mut Session| {
        session.check_streams().unwrap();
        session.outbound.open(&mut session.outbox)
    };
    let pipes: Vec<_> = (0..4096).map(|_| open(&mut session)).collect();
    assert!(session.check_streams().unwrap_err().message.contains("4096 open streams"));
    pipes[5..7].iter().for_each(|&pipe| session.end(pipe, None));
    open(&mut session);
    let given_up = [4, 5, 6].map(|at| session.poll_cancelled(pipes[at], Waker::noop()).is_ready());
    assert_eq!(given_up, [false, true, false]);
}

const STEPS: [&str; 13] = [
    r#"["pipe"]"#,
    r#"["push",["pipeline",0,["f"],[["readable",@]]]]"#,
    r#"["push",["pipeline",0,["f"],[["pipeline",@],["pipeline",0,["g"],[["pipeline",@]]]]]]"#,
    r#"["push",["pipeline",0,["f"],[["export",-1],["pipeline",@,["g"],[]]]]]"#,
    r#"["push",["pipeline",0,["f"]]]"#,
    r#"["push",["pipeline",@,["write"],[1]]]"#,
    r#"["stream",["pipeline",@,["write"],[1]]]"#,
    r#"["stream",["pipeline",@,["close"],[]]]"#,
    r#"["stream",["pipeline",@,["abort"],[]]]"#,
    r#"["pull",@]"#,
    r#"["release",@,1]"#,
    "read",
    "finish",
];

/// Skips the steps that are fatal, by running what came before them again.
fn play(steps: &[(usize, Id)]) -> Session {
    let mut session = session(&[]);
    for (at, &(step, id)) in steps.iter().enumerate() {
        match STEPS[step] {
            "read" => drop::<Poll<_>>(session.poll_read(id, Waker::noop())),
            "finish" => echo(&mut session),
            message if session.receive(&message.replace('@', &id.to_string())).is_ok() => {}
            _ => return play(&[&steps[..at], &steps[at + 1..]].concat()),
        }
    }
    session
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn nothing_stays_once_all_is_released(
        steps in prop::collection::vec((0..STEPS.len(), 1..8i64), 0..40),
    ) {
        let mut session = play(&steps);
        for round in 0..2 {
            for id in (-100..100).filter(|id| *id != 0) {
                session.receive(&format!(r#"["release",{id},1]"#)).ok();
            }
            if round == 0 {
                echo(&mut session);
            }
        }
        prop_assert_eq!((session.slots.len(), session.inbound.len()), (1, 0));
        prop_assert_eq!((session.held_bytes, session.draining_bytes), (0, 0));
    }
}
