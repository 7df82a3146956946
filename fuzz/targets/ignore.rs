//! The first line is a `MOUNT_IGNORE` list and the rest are paths, classified here the slow way too.

#![no_main]

use ipc::ignore::{Matcher, normalise};

libfuzzer_sys::fuzz_target!(|text: &str| {
    let (list, paths) = text.split_once('\n').unwrap_or((text, ""));
    let Ok(patterns) = normalise(list, "/workspace") else { return };
    let matcher = Matcher::new(&patterns).expect("a normalised list compiles");
    for pattern in &patterns {
        matcher.is_ineffective(pattern);
    }
    for path in paths.split('\n') {
        let names: Vec<_> = path.split('/').collect();
        if names.iter().all(|name| !matches!(*name, "" | "." | "..")) {
            let ignored = (1..=names.len()).any(|depth| ignores(&patterns, &names[..depth]));
            assert_eq!(matcher.is_ignored(path), ignored, "{patterns:?} on {path:?}");
        }
    }
});

fn ignores(patterns: &[String], names: &[&str]) -> bool {
    let name_matches = |glob: &&str, name: &&str| {
        matches(glob.as_bytes(), name.as_bytes(), &b'*', |wanted, found| wanted == found)
    };
    let last = patterns.iter().rfind(|pattern| {
        let body = pattern.strip_prefix('!').unwrap_or(pattern).trim_start_matches('/');
        matches(&body.split('/').collect::<Vec<_>>(), names, &"**", name_matches)
    });
    last.is_some_and(|pattern| !pattern.starts_with('!'))
}

/// `any` stands for any run of items.
fn matches<T: PartialEq>(glob: &[T], items: &[T], any: &T, fits: impl Fn(&T, &T) -> bool) -> bool {
    let mut reached: Vec<_> = (0..=items.len()).map(|at| at == 0).collect();
    for part in glob {
        let first = reached.iter().position(|&reached| reached).unwrap_or(usize::MAX);
        let after_one = |at: usize| at > 0 && reached[at - 1] && fits(part, &items[at - 1]);
        let next =
            (0..=items.len()).map(|at| if part == any { at >= first } else { after_one(at) });
        reached = next.collect();
    }
    reached[items.len()]
}
