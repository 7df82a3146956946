//! Expressions: each waits for the results that it names, then becomes a value or a call.

use std::borrow::Cow;
use std::mem;

use super::decode::Expression;
use super::session::{Call, MAX_HELD_BYTES, Session};
use super::value::{Error, Reference, Value};
use super::{Fatal, Id};

/// Results can be built from results, so the parser's limit alone does not bound them.
const MAX_DEPTH: usize = 128;

/// What one id stands for.
#[derive(Default)]
pub(super) struct Slot {
    pub state: State,
    /// The peer may still use the id.
    pub named: bool,
    pub pulled: bool,
    /// The streams that the expression names. They end when it settles.
    pub readables: Vec<Id>,
    /// Expressions that wait for this one to settle.
    dependents: Vec<Id>,
    /// How many expressions still need its result.
    holds: usize,
    weight: usize,
    draining: bool,
}

#[derive(Default)]
pub(super) enum State {
    Waiting {
        expression: Value,
        needs: Vec<Id>,
        unsettled: usize,
    },
    #[default]
    Running,
    Done(Result<Value, Error>),
}

impl Slot {
    pub fn pushed() -> Self {
        Self { named: true, ..Self::default() }
    }

    pub fn streamed() -> Self {
        Self { pulled: true, ..Self::default() }
    }

    pub fn export(path: Vec<String>) -> Self {
        Self { state: State::Done(Ok(Value::Stub(path))), ..Self::pushed() }
    }
}

impl Session {
    pub(super) fn accept(
        &mut self,
        id: Id,
        mut slot: Slot,
        expression: Expression,
    ) -> Result<(), Fatal> {
        let Expression { mut value, unsupported } = expression;
        let weight = value.weight();
        match value {
            Value::Reference(call) if self.is_open_pipe(call.id) => {
                self.slots.insert(id, slot);
                self.reweigh(id, weight);
                self.call_pipe(id, *call, unsupported.is_some());
                return Ok(());
            }
            _ => {}
        }
        let mut needs = Vec::new();
        self.link(&mut value, unsupported, &mut needs, &mut slot.readables)?;
        let mut unsettled = 0;
        for need in &needs {
            let needed = self.slot(*need);
            if !matches!(needed.state, State::Done(_)) {
                needed.dependents.push(id);
                unsettled += 1;
            }
        }
        if let Some(tag) = unsupported {
            // Evaluating a reference to a failure fails the whole expression.
            let refusal = Error::type_error(format_args!("'{tag}' values are not supported"));
            let hidden = self.hidden_id();
            let state = State::Done(Err(refusal));
            self.slots.insert(hidden, Slot { state, holds: 1, ..Slot::default() });
            needs.push(hidden);
            value = reference_to(hidden);
        }
        slot.state = State::Waiting { expression: value, needs, unsettled };
        self.slots.insert(id, slot);
        self.reweigh(id, weight);
        if unsettled == 0 {
            self.ready.push_back(id);
        }
        Ok(())
    }

    /// Holds on to what `value` names, and gives each call inside it a slot of its own.
    fn link(
        &mut self,
        value: &mut Value,
        unsupported: Option<&'static str>,
        needs: &mut Vec<Id>,
        readables: &mut Vec<Id>,
    ) -> Result<(), Fatal> {
        match value {
            Value::Reference(reference) => {
                self.named_slot(reference.id)?.holds += 1;
                needs.push(reference.id);
            }
            Value::Readable(pipe) => {
                self.name_inbound(*pipe)?;
                readables.push(*pipe);
            }
            _ => {}
        }
        for child in value.children_mut() {
            if matches!(child, Value::Reference(call) if call.args.is_some()) {
                let hidden = self.hidden_id();
                let value = mem::replace(child, reference_to(hidden));
                let slot = Slot { holds: 1, ..Slot::default() };
                self.accept(hidden, slot, Expression { value, unsupported })?;
                needs.push(hidden);
            } else {
                self.link(child, unsupported, needs, readables)?;
            }
            if self.held_bytes > MAX_HELD_BYTES {
                return Err(Fatal::Overloaded);
            }
        }
        Ok(())
    }

    pub(super) fn evaluate_ready(&mut self) {
        while let Some(id) = self.ready.pop_front() {
            let State::Waiting { expression, needs, .. } = mem::take(&mut self.slot(id).state)
            else {
                unreachable!("only a waiting slot becomes ready")
            };
            if let Some(outcome) = self.evaluate(id, expression).transpose() {
                self.settle(id, outcome);
            }
            for need in needs {
                self.slot(need).holds -= 1;
                self.forget_if_unused(need);
            }
        }
    }

    /// `None` when it has become a call.
    fn evaluate(&mut self, id: Id, mut expression: Value) -> Result<Option<Value>, Error> {
        self.substitute(&mut expression, &mut self.room())?;
        if expression.depth() > MAX_DEPTH {
            return Err(Error::new(format_args!("a value is nested over {MAX_DEPTH} deep")));
        }
        let weight = expression.weight();
        let Value::Reference(call) = expression else { return Ok(Some(expression)) };
        let path = match &*self.look_up(&call)? {
            Value::Stub(path) => path.clone(),
            _ => return Err(Error::not_a_function(&call.path)),
        };
        self.calls.push_back(Call { id, path, args: call.args.unwrap_or_default() });
        self.reweigh(id, weight);
        Ok(None)
    }

    /// Replaces every reference but a call with a copy of what it names, within `room` bytes.
    fn substitute(&self, value: &mut Value, room: &mut usize) -> Result<(), Error> {
        match value {
            Value::Reference(reference) if reference.args.is_none() => {
                let found = self.look_up(reference)?;
                let Some(left) = room.checked_sub(found.weight()) else {
                    return Err(Error::new(Fatal::Overloaded));
                };
                (*value, *room) = (found.into_owned(), left);
                Ok(())
            }
            _ => value.children_mut().try_for_each(|child| self.substitute(child, room)),
        }
    }

    fn look_up(&self, reference: &Reference) -> Result<Cow<'_, Value>, Error> {
        let State::Done(outcome) = &self.slots[&reference.id].state else {
            unreachable!("an expression waits for all that it names")
        };
        let mut value = outcome.as_ref().map_err(Error::clone)?;
        for (at, step) in reference.path.iter().enumerate() {
            let property = match value {
                Value::Stub(base) => {
                    let path = [base, &reference.path[at..]].concat();
                    let exists = (self.exists)(&path);
                    return Ok(Cow::Owned(if exists {
                        Value::Stub(path)
                    } else {
                        Value::Undefined
                    }));
                }
                Value::Object(members) => members.iter().rfind(|m| m.0 == *step).map(|m| &m.1),
                Value::List(items) => step.parse().ok().and_then(|index: usize| items.get(index)),
                Value::Undefined | Value::Null => {
                    return Err(Error::type_error(format_args!(
                        "cannot read '{step:.200}' of nothing"
                    )));
                }
                _ => None,
            };
            value = property.unwrap_or(&Value::Undefined);
        }
        Ok(Cow::Borrowed(value))
    }

    pub(super) fn settle(&mut self, id: Id, mut outcome: Result<Value, Error>) {
        let mut weight = outcome.as_ref().map_or_else(Error::weight, Value::weight);
        if weight > self.room() + self.slots[&id].weight {
            let refusal = Error::new(Fatal::Overloaded);
            (weight, outcome) = (refusal.weight(), Err(refusal));
        }
        self.reweigh(id, weight);
        let slot = self.slot(id);
        slot.state = State::Done(outcome);
        let (dependents, readables) =
            (mem::take(&mut slot.dependents), mem::take(&mut slot.readables));
        if slot.pulled {
            self.send_result(id);
        }
        for dependent in dependents {
            if let State::Waiting { unsettled, .. } = &mut self.slot(dependent).state {
                *unsettled -= 1;
                if *unsettled == 0 {
                    self.ready.push_back(dependent);
                }
            }
        }
        readables.into_iter().for_each(|pipe| self.cancel_inbound(pipe));
        self.forget_if_unused(id);
    }

    pub(super) fn forget_if_unused(&mut self, id: Id) {
        let slot = self.slot(id);
        if !slot.named && slot.holds == 0 && matches!(slot.state, State::Done(_)) {
            self.held_bytes -= self.slots.remove(&id).map_or(0, |slot| slot.weight);
        }
    }

    /// Records that the slot now holds `contents` bytes.
    pub(super) fn reweigh(&mut self, id: Id, contents: usize) {
        // A hash table is as little as half full.
        let weight = 2 * size_of::<Slot>() + contents;
        let slot = self.slot(id);
        let (before, draining) =
            (mem::replace(&mut slot.weight, weight), mem::take(&mut slot.draining));
        self.held_bytes = self.held_bytes - before + weight;
        self.draining_bytes -= if draining { before } else { 0 };
    }

    pub(super) fn mark_draining(&mut self, id: Id) {
        let slot = self.slot(id);
        slot.draining = true;
        self.draining_bytes += self.slots[&id].weight;
    }

    /// Unsent answers count, since one result can settle many expressions with no input between.
    fn room(&self) -> usize {
        MAX_HELD_BYTES.saturating_sub(self.held_bytes + self.outbox.bytes)
    }

    fn slot(&mut self, id: Id) -> &mut Slot {
        self.slots.get_mut(&id).expect("a slot stays while anything needs it")
    }

    fn hidden_id(&mut self) -> Id {
        self.last_hidden_id += 1;
        self.last_hidden_id
    }
}

fn reference_to(id: Id) -> Value {
    Value::Reference(Box::new(Reference { id, path: Vec::new(), args: None }))
}
