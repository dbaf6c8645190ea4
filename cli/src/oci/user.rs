//! Finds a user in an image's `/etc/passwd` and `/etc/group`, by the rules of OCI's runtimes.

use anyhow::{Context, Result};

use super::Tree;

const MAX_FILE: u64 = 16 << 20;

#[derive(Debug, PartialEq)]
pub struct User {
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
}

fn rows(text: &str) -> impl Iterator<Item = Vec<&str>> {
    text.lines().map(|line| line.trim().split(':').collect())
}

fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

impl User {
    /// `wanted` is `USER[:GROUP]`, each a name or a number. An empty user is root.
    pub fn find(tree: &mut Tree, wanted: &str) -> Result<Self> {
        let [passwd, group] = ["/etc/passwd", "/etc/group"].map(|path| {
            tree.read(path, MAX_FILE)
                .map(|bytes| String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned())
        });
        Self::among(&passwd?, &group?, wanted)
    }

    fn among(passwd: &str, groups: &str, wanted: &str) -> Result<Self> {
        let (user, group) = wanted.split_once(':').unwrap_or((wanted, ""));
        let user = if user.is_empty() { "0" } else { user };
        let is = |text: &str, name: &str, id: &str| match number(text) {
            Some(wanted) => number(id) == Some(wanted),
            None => name == text,
        };
        let account = rows(passwd).find_map(|row| match row[..] {
            [name, _, uid, gid, _, home, ..] if is(user, name, uid) => {
                Some((name, number(uid)?, number(gid)?, home))
            }
            _ => None,
        });
        let (name, uid, gid, home) = (account.or_else(|| Some(("", number(user)?, 0, "/"))))
            .with_context(|| format!("the image's /etc/passwd has no user {user:?}"))?;
        let listed = |has: &dyn Fn(&[&str]) -> bool| -> Vec<u32> {
            rows(groups)
                .filter(|row| row.len() > 2 && has(row))
                .filter_map(|row| number(row[2]))
                .collect()
        };
        let (gid, others) = if group.is_empty() {
            let has_user = |members: &&str| members.split(',').any(|member| member == name);
            (gid, listed(&|row| !name.is_empty() && row.get(3).is_some_and(has_user)))
        } else {
            let gid = number(group).or_else(|| listed(&|row| row[0] == group).first().copied());
            (
                gid.with_context(|| format!("the image's /etc/group has no group {group:?}"))?,
                Vec::new(),
            )
        };
        let groups =
            [gid].into_iter().chain(others.into_iter().filter(|&other| other != gid)).collect();
        Ok(Self { uid, gid, groups, home: if home.is_empty() { "/" } else { home }.into() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn users_and_groups_are_found_by_name_or_number() {
        let passwd = "root:x:0:0::/root:/bin/sh\r\napp:x:1000:100::/home/app:/bin/sh\nshort\n";
        let groups = "users:x:100:app\nsgx:x:7:other,app\nempty:x:8:\n";
        let found = |wanted| {
            User::among(passwd, groups, wanted).map(|it| (it.uid, it.gid, it.groups, it.home))
        };
        for app in ["app", "1000", "app:"] {
            assert_eq!(found(app).unwrap(), (1000, 100, vec![100, 7], "/home/app".into()));
        }
        assert_eq!(found("").unwrap(), (0, 0, vec![0], "/root".into()));
        assert_eq!(found("app:empty").unwrap(), (1000, 8, vec![8], "/home/app".into()));
        assert_eq!(found("5").unwrap(), (5, 0, vec![0], "/".into()));
        assert_eq!(found("5:6").unwrap(), (5, 6, vec![6], "/".into()));
        for absent in ["nobody", "app:nogroup", "-1", "4294967295"] {
            assert!(found(absent).is_err(), "{absent}");
        }
    }
}
