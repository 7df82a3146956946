//! Orders of actions that the rules once got wrong, and the shortest example of each exemption.

use super::exemption::Exemption::*;
use super::families::{BUSY, PULL, PUSH};
use super::search::play;
use super::tree::Edit::*;
use super::world::Action::{self, *};
use super::world::Lost::*;
use super::world::Size::*;

/// Each must end with both sides agreed, and need just the exemptions after its arrow.
macro_rules! cases {
    ($($name:ident: $($action:expr),* $(=> $($exemption:ident),*)?;)*) => {$(
        #[test]
        fn $name() {
            let world = play(&[$($action),*], true).unwrap();
            assert_eq!(world.ledger.exemptions, [$($($exemption),*)?].into());
        }
    )*};
}

const PUSH_ONE: Action = Push(One, No);
const CUT_PUSH: Action = Push(All, Answer);

cases! {
    host_edits_and_deletes_what_it_pulled:
        Command(Write("f")), PULL, Host(Write("f")), Host(Delete("f"));
    host_does_so_after_it_reconnects:
        PUSH, Command(Write("f")), PULL, Cut, Host(Write("f")), Host(Delete("f"));
    host_does_so_after_a_pack:
        PUSH, Command(Write("f")), Pack(All, No), Host(Write("f")), Host(Delete("f"));
    host_moves_a_file_back:
        Host(Write("f")), PUSH, PULL, Command(Move("f", "b")), PULL, Host(Move("b", "f")),
        Host(Write("b"));
    host_moves_a_pulled_file_back:
        PUSH, Command(Write("f")), PULL, Command(Move("f", "b")), PULL, Host(Move("b", "f")),
        Host(Write("b"));
    an_echo_follows_a_block_without_the_delete:
        Command(Write("f")), PULL, Command(Move("f", "b")), Block(One, No);
    an_echo_follows_a_pull_that_gave_up:
        Command(Write("f")), BUSY, Push(All, Request), PULL, PUSH_ONE, BUSY, Command(Delete("f")),
        PULL, PUSH;
    a_move_back_is_split_between_blocks:
        PUSH, Command(Write("f")), PULL, Command(Move("f", "b")), BUSY, PULL, Cut,
        Host(Move("b", "f")), PUSH_ONE, PUSH_ONE;
    a_file_replaces_directories_that_a_delete_left:
        PUSH, Command(Write("a/d/n")), PULL, Command(Write("a/d/n")), Host(Write("a"));
    a_command_empties_a_remnant:
        Host(Write("a/n")), PUSH, PULL, Command(Write("a/n")), Host(Delete("a")), PUSH,
        Command(Delete("a/n"));
    both_delete_what_is_in_a_remnant:
        PUSH, Command(Write("a/n")), PULL, Host(Delete("a")), PUSH_ONE, Command(Delete("a/n"));
    a_remnant_waits_for_the_last_block:
        PUSH, Command(Write("a/n")), PULL, Host(Move("a", "b")), PUSH_ONE, PUSH_ONE, PULL;
    an_ignored_file_does_not_bring_its_directory_back:
        PUSH, Command(Write("a/n")), PULL, Host(Delete("a")), Ignored, PUSH_ONE,
        Host(Write("a/n")), Host(Delete("a"));
    a_resumed_push_leaves_out_the_delete_of_a_directorys_file:
        PUSH, Command(Write("a/n")), PULL, Host(Delete("a")), PUSH_ONE, Host(Write("a/n"));
    a_repeated_delete_spares_a_new_directory:
        PUSH, Command(Write("a/n")), BUSY, PULL, Command(Delete("a")), PULL, PUSH_ONE,
        Host(Mkdir("a"));
    a_block_ends_on_a_directory_that_went_early:
        Host(Write("a/n")), PUSH, PULL, Command(Write("a/n")), Host(Delete("a")), PUSH,
        Block(One, No), Host(Write("a/n"));
    a_repeat_has_an_alias_without_its_symlink:
        PUSH, Command(Write("t/n")), Command(Write("a/n")), BUSY, PULL, Host(Delete("a")), CUT_PUSH,
        Host(Link("a")), BUSY;
    an_empty_push_follows_a_probe:
        Host(Write("f")), PUSH, Host(Write("f")), Push(All, Request), Host(Write("f")), Defer(No);
    a_new_hosts_revs_go_on_from_the_last_ones:
        Host(Write("f")), PUSH, PULL, NewHost, Host(Write("f")), Host(Write("f"));
    a_new_host_pulls_first:
        PUSH, Command(Write("f")), PULL, NewHost, PULL, Host(Delete("f"));
    a_new_host_pulls_first_and_the_last_never_showed_a_cursor:
        PUSH, Command(Write("f")), BUSY, PULL, NewHost, PULL, Host(Delete("f"));
    a_restart_follows_a_new_hosts_push:
        Host(Write("f")), PUSH, PULL, NewHost, PUSH, Restart;
    a_delete_is_no_echo_once_the_host_has_answered:
        Host(WriteSame("f")), PUSH, PULL, Command(Delete("f")), PULL, PULL, Command(WriteSame("f")),
        PULL, Host(Delete("f"));
}

cases! {
    unpushed_edit: Host(Write("f")), Command(Write("f")), PULL => UnpushedEdit;
    unpushed_symlink:
        Host(Write("t/n")), Host(Mkdir("a")), PUSH, Host(Link("a")), Command(Write("a/n")), PULL
        => UnpushedSymlink;
    made_up_parent:
        Host(Mkdir("a")), PUSH, Host(Delete("a")), Command(Write("a/n")), PULL => MadeUpParent;
    same_version_deleted:
        Host(WriteSame("f")), PUSH, Command(Write("f")), Settle, Command(WriteSame("f")),
        Host(Delete("f")) => SameVersionDeleted;
    delete_like_echo:
        Host(WriteSame("f")), PUSH, Command(Delete("f")), BUSY, PULL, Command(WriteSame("f")), PULL,
        Host(Delete("f")) => DeleteLikeEcho;
    delete_of_older_version:
        Host(WriteSame("f")), PUSH, Command(Write("f")), PULL, Host(WriteSame("f")),
        Host(Delete("f")) => DeleteOfOlderVersion;
    unconfirmed_pull:
        Command(Write("f")), BUSY, PULL, Cut, Host(Write("f")), Host(Delete("f")) => UnconfirmedPull;
    unread_window:
        Host(Write("f")), PUSH, Command(Write("b")), Command(Write("f")), Block(One, No),
        Host(Write("f")), Host(Delete("f")) => UnreadWindow;
    move_like_echo:
        PUSH, Command(Write("f")), PULL, Command(Move("f", "b")), BUSY, PULL, Cut,
        Host(Move("b", "f")), Host(Write("b")) => MoveLikeEcho;
    forgotten_delete:
        Host(Write("f")), PUSH, Host(Write("f")), Host(Delete("f")), LoseIndex => ForgottenDelete;
    host_without_cursor:
        Host(Write("f")), PUSH, LoseIndex, Host(Write("f")), PULL => HostWithoutCursor;
    left_out_of_refill:
        PULL, Host(Write("f")), CUT_PUSH, Host(Write("f")), LoseIndex => LeftOutOfRefill;
    unproved_host: Command(Write("f")), PULL, NewHost => UnprovedHost;
    alias_without_symlink:
        Host(Write("a/n")), PUSH, Host(Delete("a")), Host(Write("t/n")), Push(All, Request),
        Host(Link("a")) => AliasWithoutSymlink;
    skipped_by_alias:
        Host(Write("a/n")), Host(Mkdir("t")), PUSH, Host(Link("a")), Host(Write("t/n")), PUSH_ONE
        => SkippedByAlias;
}
