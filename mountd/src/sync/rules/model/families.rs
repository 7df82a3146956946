//! The searches. Several small sets of actions reach deeper than one large one.

use super::super::{Rule, SWITCHED_OFF};
use super::search::{Family, play, search};
use super::tree::Edit::{self, *};
use super::world::Action::{self, *};
use super::world::Lost::*;
use super::world::Size::*;

const DEPTH: usize = 3;

pub const PUSH: Action = Push(All, No);
pub const PULL: Action = Pull(All, No);
/// With something to push, the host echoes what it pulls.
pub const BUSY: Action = Host(Write("u"));

const SYNCS: &[Action] = &[PUSH, PULL, BUSY];
pub const CUTS: &[Action] = &[
    Push(All, Request),
    Push(All, Answer),
    Pull(All, Answer),
    Pull(All, Ack),
    Pull(All, AckAnswer),
];
pub const SPLITS: &[Action] = &[Push(One, No), Push(One, Answer), Pull(One, No), Cut];
pub const BLOCKS: &[Action] =
    &[Defer(No), Defer(Answer), Block(All, No), Block(One, No), Block(All, Answer), Pack(One, No)];

pub fn deeper() -> usize {
    std::env::var("MODEL_DEPTH").map_or(0, |it| it.parse().expect("MODEL_DEPTH"))
}

fn both(edits: &[Edit]) -> Vec<Action> {
    edits.iter().flat_map(|edit| [Host(*edit), Command(*edit)]).collect()
}

/// The edits were made by the host; by commands; and by commands, with their echo still to come.
fn openings(edits: &[Edit]) -> Vec<Vec<Action>> {
    let by = |side: fn(Edit) -> Action| edits.iter().map(|edit| side(*edit)).collect::<Vec<_>>();
    vec![
        [&by(Host), &[PUSH, PULL][..]].concat(),
        [&[PUSH], &by(Command)[..], &[PULL]].concat(),
        [&[PUSH], &by(Command)[..], &[BUSY, PULL]].concat(),
    ]
}

fn family(made: &[Edit], edits: &[Edit], others: &[&[Action]]) -> Family {
    let actions = [both(edits), SYNCS.to_vec(), others.concat()].concat();
    Family { openings: openings(made), actions, depth: DEPTH + deeper() }
}

fn check(family: &Family) {
    let findings = search(family);
    let name = std::thread::current().name().unwrap_or_default().to_owned();
    println!("{name}: depth {}, {} states", family.depth, findings.states);
    for (exemption, trail) in &findings.exemptions {
        println!("- {exemption:?}: {trail:?}");
    }
    for (fault, trail) in &findings.faults {
        println!("! {fault}: {trail:?}");
        let _ = play(trail, true);
    }
    assert!(findings.faults.is_empty());
}

macro_rules! families {
    ($($name:ident: $family:expr;)*) => {$(
        #[test]
        fn $name() {
            check(&$family);
        }
    )*};
}

const FILE: &[Edit] = &[Write("f"), Delete("f")];
const SAME: &[Edit] = &[WriteSame("f"), Write("f"), Delete("f")];
const MODE: &[Edit] = &[Chmod("f"), Write("f"), Delete("f")];
const DIR: &[Edit] = &[Write("a/n"), Delete("a/n"), Delete("a"), Chmod("a")];
const KINDS: &[Edit] = &[Write("a/n"), Write("a"), Mkdir("a"), Delete("a")];
const LINKS: &[Edit] = &[Link("a"), Write("a/n"), Delete("a")];
const MOVES: &[Edit] = &[Move("a", "b"), Move("b", "a"), Write("a/n")];
const NESTED: &[Edit] = &[Write("a/d/n"), Delete("a/d"), Delete("a"), Write("a")];
const F: &[Edit] = &[WriteSame("f")];
const A: &[Edit] = &[Write("a/n")];
const A_AND_T: &[Edit] = &[Write("t/n"), Write("a/n")];
const LINK: &[Edit] = &[Write("t/n"), Link("a")];
const LOST_ANSWERS: &[Action] = &[Push(All, Answer), Pull(All, Answer)];

fn from_nothing(family: Family) -> Family {
    Family { openings: vec![vec![]], depth: family.depth + 1, ..family }
}

fn backed_up(mut family: Family) -> Family {
    let openings = family.openings.iter().flat_map(|opening| {
        [&[Backup][..], &[Command(Write("f")), Backup]].map(|end| [opening, end].concat())
    });
    family.openings = openings.collect();
    family
}

families! {
    first_contact: from_nothing(family( &[], FILE, &[CUTS, &[Block(All, No), Defer(No), Restart]]));
    file_with_cuts: family( F, FILE, &[CUTS, &[Cut, Restart, Forget]]);
    file_in_blocks: family( F, FILE, &[BLOCKS, SPLITS]);
    file_changed_in_a_fetch: family( F, MODE, &[LOST_ANSWERS, &[Race(Write("f")), Race(Delete("f"))]]);
same_bytes_again: family( F, SAME, &[LOST_ANSWERS, &[Settle, Forget]]);
    modes: family( F, MODE, &[LOST_ANSWERS, SPLITS]);
    directory_with_cuts: family( A, DIR, &[CUTS, &[Settle, Forget]]);
    directory_in_blocks: family( A, DIR, &[SPLITS, &[Block(One, No), Defer(No)]]);
    nested_directories: family( &[Write("a/d/n")], NESTED, &[SPLITS]);
    ignored_file: family( A, &[Write("a/n"), Delete("a"), Write("a")], &[LOST_ANSWERS, &[Ignored, Push(One, No)]]);
    changes_of_kind: family( A, KINDS, &[LOST_ANSWERS, SPLITS]);
    directory_to_symlink: family( A_AND_T, LINKS, &[LOST_ANSWERS, SPLITS, &[Host(Write("t/n"))]]);
    symlink_to_directory: family( LINK, LINKS, &[LOST_ANSWERS, &[Command(Chmod("a")), Settle, Block(One, No)]]);
    moved_directory: family( A, MOVES, &[LOST_ANSWERS, SPLITS]);
    moved_file: family( F, &[Move("f", "b"), Move("b", "f"), Write("f")], &[LOST_ANSWERS, SPLITS]);
    new_secret: family( F, FILE, &[LOST_ANSWERS, &[NewSecret, Push(One, No)]]);
    new_host: family( F, FILE, &[LOST_ANSWERS, &[NewHost, NewSecret]]);
    lost_index: family( F, FILE, &[LOST_ANSWERS, &[LoseIndex, Block(All, No), Push(One, No)]]);
    restored_sandbox: backed_up(family( F, FILE, &[LOST_ANSWERS, &[Restore, Block(All, No)]]));
}

#[test]
fn each_rule_is_needed() {
    let families = [
        (Rule::OneHost, family(F, FILE, &[&[Cut]])),
        (Rule::Echo, family(F, FILE, &[])),
        (Rule::Delete, family(F, FILE, &[])),
        (Rule::Stale, family(F, FILE, &[&[LoseIndex]])),
        (Rule::Conflict, family(F, FILE, &[])),
    ];
    for (rule, family) in families {
        SWITCHED_OFF.set(Some(rule));
        let faults = search(&family).faults;
        SWITCHED_OFF.set(None);
        println!("- without {rule:?}: {faults:?}");
        assert!(!faults.is_empty(), "{rule:?} is needless");
        faults
            .values()
            .for_each(|trail| assert!(play(trail, true).is_ok(), "{trail:?} fails anyway"));
    }
}
