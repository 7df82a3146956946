//! A breadth-first search of every order of some actions.

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use super::exemption::Exemption;
use super::judge::Outcome;
use super::world::{Action, World};

pub struct Family {
    /// Each leads to a state that the search starts from.
    pub openings: Vec<Vec<Action>>,
    pub actions: Vec<Action>,
    /// How many actions follow an opening.
    pub depth: usize,
}

#[derive(Default)]
pub struct Findings {
    pub states: usize,
    /// The shortest way to each.
    pub faults: BTreeMap<String, Vec<Action>>,
    pub exemptions: BTreeMap<Exemption, Vec<Action>>,
}

fn fingerprint(world: &World) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(world)
}

/// Takes those of `actions` that can happen, and then syncs until both sides agree.
pub fn play(actions: &[Action], prints_messages: bool) -> Outcome<World> {
    let mut world = World::new();
    world.prints_messages = prints_messages;
    for action in actions {
        if world.allows(*action) {
            if prints_messages {
                println!("  {action:?}");
            }
            world.act(*action)?;
        }
    }
    world.converge(|_| false).map(|()| world)
}

/// Stops after the first depth that has a fault.
pub fn search(family: &Family) -> Findings {
    let (mut seen, mut converging) = (HashSet::new(), HashSet::new());
    let mut findings = Findings::default();
    let mut visit = |mut world: World, trail: &[Action], actions: &[Action]| {
        let acted = actions.iter().try_for_each(|action| world.act(*action));
        let mut exemptions = std::mem::take(&mut world.ledger.exemptions);
        let is_new = acted.is_ok() && seen.insert(fingerprint(&world));
        let mut outcome = acted;
        if is_new {
            let mut end = world.clone();
            outcome = end.converge(|world| !converging.insert(fingerprint(world)));
            exemptions.append(&mut end.ledger.exemptions);
            findings.states += 1;
        }
        let trail = || [trail, actions].concat();
        for exemption in exemptions {
            findings.exemptions.entry(exemption).or_insert_with(trail);
        }
        if let Err(fault) = outcome {
            findings.faults.entry(fault).or_insert_with(trail);
        }
        (is_new.then(|| (world, trail())), findings.faults.is_empty())
    };
    let mut is_sound = true;
    let mut layer = vec![];
    for opening in &family.openings {
        let reached;
        (reached, is_sound) = visit(World::new(), &[], opening);
        layer.extend(reached);
    }
    for depth in 1..=family.depth {
        if !is_sound {
            break;
        }
        for (world, trail) in std::mem::take(&mut layer) {
            for &action in family.actions.iter().filter(|action| world.allows(**action)) {
                let reached;
                (reached, is_sound) = visit(world.clone(), &trail, &[action]);
                layer.extend(reached.filter(|_| depth < family.depth));
            }
        }
    }
    findings
}
