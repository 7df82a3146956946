//! Long random walks in which only one side edits, with every kind of cut. They reach what the
//! searches are too shallow for, and none may need an exemption for a lost or returning file.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::families::{BLOCKS, BUSY, CUTS, PULL, PUSH, SPLITS, deeper};
use super::search::play;
use super::tree::Edit::{self, *};
use super::world::Action::{self, *};

const EDITS: &[Edit] = &[
    Write("f"),
    WriteSame("f"),
    Chmod("f"),
    Delete("f"),
    Move("f", "b"),
    Move("b", "a"),
    Move("a", "b"),
    Write("a"),
    Mkdir("a"),
    Link("a"),
    Chmod("a"),
    Delete("a"),
    Write("a/n"),
    Delete("a/n"),
    Write("a/d/n"),
    Delete("a/d"),
    Write("t/n"),
];

fn walks(side: fn(Edit) -> Action, unrelated: Action) -> impl Strategy<Value = Vec<Action>> {
    let edits: Vec<_> = EDITS.iter().map(|edit| side(*edit)).collect();
    let rare = [CUTS, SPLITS, BLOCKS, &[Settle, Forget, Restart]].concat();
    let action = prop_oneof![select(edits), select(vec![PUSH, PULL, unrelated]), select(rare)];
    prop::collection::vec(action, 0..40)
}

proptest! {
    #![proptest_config(Config {
        cases: 500 * 20u32.pow(deeper() as u32),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 10_000,
        ..Config::default()
    })]

    #[test]
    fn only_commands_edit(actions in walks(Command, BUSY)) {
        let outcome = play(&actions, false).map(|world| world.ledger.exemptions);
        prop_assert!(outcome.as_ref().is_ok_and(|needed| needed.iter().all(|it| it.is_alias())), "{outcome:?}");
    }

    #[test]
    fn only_the_host_edits(actions in walks(Host, Command(Write("u")))) {
        let outcome = play(&actions, false).map(|world| world.ledger.exemptions);
        prop_assert!(outcome.as_ref().is_ok_and(|needed| needed.iter().all(|it| it.is_alias())), "{outcome:?}");
    }
}
