//! `MOUNT_IGNORE`: patterns for paths that stay out of sync.

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

/// The host's limit.
const MAX_PATTERN_CHARS: usize = 4096;
/// What Linux allows one variable.
const MAX_LIST_BYTES: usize = 128 << 10;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error(
        "a pattern may have {MAX_PATTERN_CHARS} characters, and the list {MAX_LIST_BYTES} bytes"
    )]
    TooLong,
    #[error("the pattern {pattern:?} {problem}")]
    Pattern { pattern: String, problem: &'static str },
}

/// Splits a list at commas and line ends, and spells each pattern as the host does.
pub fn normalise(list: &str, mount_point: &str) -> Result<Vec<String>, Error> {
    let items = list.trim_start_matches('\u{feff}').split([',', '\n', '\r']);
    let patterns = items.map(str::trim).filter(|pattern| !pattern.is_empty());
    let is_too_long = |pattern: &str| pattern.chars().count() > MAX_PATTERN_CHARS;
    if list.len() > MAX_LIST_BYTES || patterns.clone().any(is_too_long) {
        return Err(Error::TooLong);
    }
    patterns
        .map(|pattern| {
            normalise_one(pattern, mount_point)
                .map_err(|problem| Error::Pattern { pattern: pattern.to_owned(), problem })
        })
        .collect()
}

fn normalise_one(pattern: &str, mount_point: &str) -> Result<String, &'static str> {
    let (sign, body) = pattern.strip_prefix('!').map_or(("", pattern), |body| ("!", body));
    if !body.starts_with('/') && !body.starts_with("**/") {
        return Err("must start with / (the workspace root) or **/ (any depth)");
    }
    // A name may hold these separators, but hardly before what begins a pattern.
    let begins_another =
        |rest: &str| ["/", "**/", "!/", "!**/"].iter().any(|s| rest.starts_with(s));
    let mut separators = body.match_indices(|c: char| c == ';' || c.is_whitespace());
    if separators.any(|(at, separator)| begins_another(&body[at + separator.len()..]))
        || body.contains("; ")
        || body.ends_with(';')
    {
        return Err("looks like several; put commas or line ends between patterns");
    }
    if body.contains(" # ") {
        return Err("may not be followed by a comment");
    }
    if body.contains(['{', '}', '[', ']', '?', '\\']) {
        return Err("may not contain any of { } [ ] ? \\");
    }
    let below_mount = body.strip_prefix(mount_point).filter(|r| r.is_empty() || r.starts_with('/'));
    let body = below_mount.unwrap_or(body).trim_matches('/');
    let segments = || body.split('/');
    if body.is_empty() || segments().all(|segment| matches!(segment, "*" | "**")) {
        return Err("would match the whole workspace");
    }
    if segments().any(|segment| matches!(segment, "" | "." | "..")) {
        return Err("has an empty, . or .. segment");
    }
    if segments().any(|segment| segment != "**" && segment.contains("**")) {
        return Err("has ** inside a segment");
    }
    let anchor = if body.starts_with("**/") { "" } else { "/" };
    Ok(format!("{sign}{anchor}{body}"))
}

/// Classifies paths, which are relative to the workspace.
#[derive(Debug, Default)]
pub struct Matcher {
    globs: GlobSet,
    keeps_synced: Vec<bool>,
}

impl Matcher {
    /// `patterns` come from [`normalise`].
    pub fn new(patterns: &[String]) -> Result<Self, globset::Error> {
        let mut globs = GlobSetBuilder::new();
        let mut keeps_synced = Vec::new();
        for pattern in patterns {
            let body = body_of(pattern);
            let mut stem = body;
            while let Some(shorter) = stem.strip_suffix("/**") {
                stem = shorter;
            }
            // Here a final `**` also matches no segment at all; in globset it does not.
            for glob in std::iter::once(body).chain((stem != body).then_some(stem)) {
                globs.add(GlobBuilder::new(glob).literal_separator(true).build()?);
                keeps_synced.push(pattern.starts_with('!'));
            }
        }
        Ok(Self { globs: globs.build()?, keeps_synced })
    }

    pub fn is_ignored(&self, path: &str) -> bool {
        !self.globs.is_empty()
            && (path.match_indices('/').any(|(end, _)| self.ignores_entry(&path[..end]))
                || self.ignores_entry(path))
    }

    /// Like [`Self::is_ignored`], for a path whose parent is known to be synced.
    pub fn ignores_entry(&self, path: &str) -> bool {
        !self.globs.is_empty()
            && !path.is_empty()
            && self.globs.matches(path).last().is_some_and(|&last| !self.keeps_synced[last])
    }

    /// Whether `pattern` is an exclusion below an ignored directory, where it has no effect.
    pub fn is_ineffective(&self, pattern: &str) -> bool {
        let segments: Vec<_> = body_of(pattern).split('/').filter(|s| *s != "**").collect();
        let example = segments.join("/").replace('*', "x");
        pattern.starts_with('!')
            && example.rsplit_once('/').is_some_and(|(parent, _)| self.is_ignored(parent))
    }
}

fn body_of(pattern: &str) -> &str {
    pattern.strip_prefix('!').unwrap_or(pattern).trim_start_matches('/')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matcher(list: &str) -> Matcher {
        Matcher::new(&normalise(list, "/workspace").unwrap()).unwrap()
    }

    #[test]
    fn spells_patterns_as_the_host_does() {
        let list = " /workspace/dist/ ,/**/x,,/a/**,!/workspaces/b,/a/**\r\n";
        let expected = ["/dist", "**/x", "/a/**", "!/workspaces/b", "/a/**"];
        assert_eq!(normalise(list, "/workspace").unwrap(), expected);
    }

    #[test]
    fn names_the_pattern_that_it_refuses() {
        for bad in ["dist", "/a?", "/a//b", "/a/../b", "/a**", "/**/*", "/workspace", "!", "/"] {
            let error = normalise(&format!("/ok,{bad}"), "/workspace").unwrap_err();
            assert!(error.to_string().contains(&format!("{bad:?}")), "{error}");
        }
    }

    #[test]
    fn takes_one_pattern_a_line() {
        let list = "\u{feff}**/node_modules\r\n  /my dist,\n\n/a;b\n";
        assert_eq!(normalise(list, "/workspace").unwrap(), ["**/node_modules", "/my dist", "/a;b"]);
    }

    #[test]
    fn refuses_other_separators() {
        for list in ["/a /b", "/a;/b", "/a; b", "/a;", "**/a\t**/b", "/a  !/a/b", "/a\u{a0}/b"] {
            let error = normalise(list, "/workspace").unwrap_err();
            assert!(error.to_string().contains("put commas or line ends"), "{list:?}: {error}");
        }
        assert!(normalise("/dist # output", "/workspace").is_err());
    }

    #[test]
    fn the_hosts_limit_is_for_each_pattern() {
        let longest = format!("/{}", "é".repeat(MAX_PATTERN_CHARS - 1));
        assert!(matcher(&longest).is_ignored(&longest[1..]));
        assert_eq!(normalise(&format!("{longest}x"), "/workspace"), Err(Error::TooLong));
        let many: String = (0..6000).map(|n| format!("**/build-{n}*/x,")).collect();
        assert!(matcher(&many).is_ignored("a/build-5999z/x"));
        assert_eq!(normalise(&many.repeat(2), "/workspace"), Err(Error::TooLong));
    }

    #[test]
    fn the_last_match_and_the_first_ignored_prefix_decide() {
        let matcher = matcher("**/node_modules,!/keep/node_modules,/a/**,/*.log,/x/**/y");
        for path in ["node_modules", "p/node_modules/q", "a", "a/b", ".x.log", "x/y", "x/1/2/y/z"] {
            assert!(matcher.is_ignored(path), "{path}");
        }
        for path in ["", "keep/node_modules/q", "ab", "p/a", "p/x.log", "Node_modules", "x"] {
            assert!(!matcher.is_ignored(path), "{path}");
        }
    }

    #[test]
    fn finds_exclusions_below_an_ignored_directory() {
        let matcher = matcher("**/node_modules,/logs/*");
        assert!(matcher.is_ineffective("!**/node_modules/.bin"));
        assert!(!matcher.is_ineffective("!/logs/keep"));
    }
}
