//! The cases that the wire leaves undecided, or that are the host's own doing.

/// `judge` has the exact condition of each.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Exemption {
    /// A pull overwrote an edit that the host never pushed. A command had changed the same path,
    /// or one above or below it.
    UnpushedEdit,
    /// A pull went through a symlink that the host had made and never pushed.
    UnpushedSymlink,
    /// The host deleted or replaced a directory, and made it again for what a pull put in it.
    MadeUpParent,
    /// The host deleted or moved the very version that a command had made as well.
    SameVersionDeleted,

    /// What the host deleted came back: an echo of an earlier delete would look the same.
    DeleteLikeEcho,
    /// What the host deleted came back: it had first returned it to a version from before its last
    /// window, so it may not have read that.
    DeleteOfOlderVersion,
    /// What the host deleted came back: it had first changed what it pulled, and no push had
    /// followed that pull on its connection.
    UnconfirmedPull,
    /// A push followed a window that the host did not read to its end. Its delete moved the unread
    /// version to `recovery/`.
    UnreadWindow,
    /// The host moved a version back to where the sandbox had it, and the delete of the other name
    /// was not in the same block, so it was taken for an echo.
    MoveLikeEcho,

    /// What the host deleted came back: the index or the host was new, or the secret was.
    ForgottenDelete,
    /// After such a loss, the sandbox's version went to a host that had never fetched.
    HostWithoutCursor,
    /// After such a loss, it went over an edit that a resumed push had left out.
    LeftOutOfRefill,
    /// The host was replaced before any push of its own arrived. The next is taken for the same.
    UnprovedHost,

    /// The host put a symlink in a directory's place, and pushed the paths in it as they look
    /// through the symlink, without the symlink.
    AliasWithoutSymlink,
    /// A block ended on such a path, and the host's own cursor skipped changes.
    SkippedByAlias,
}

impl Exemption {
    pub fn is_alias(self) -> bool {
        matches!(self, Self::AliasWithoutSymlink | Self::SkippedByAlias)
    }
}
