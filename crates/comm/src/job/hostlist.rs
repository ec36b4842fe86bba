//! Slurm's lists of hosts, such as `gpu[01-04,09],login2`.

/// The first host of a list.
pub fn first(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list.trim());
    loop {
        let (text, after) = rest.split_at(rest.find([',', '[']).unwrap_or(rest.len()));
        host += text;
        let Some(bracketed) = after.strip_prefix('[') else {
            return Some(host).filter(|host| !host.is_empty());
        };
        let (ranges, after) = bracketed.split_once(']')?;
        host += ranges.split([',', '-']).next().filter(|number| !number.is_empty())?;
        rest = after;
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_host_keeps_its_zeros_and_all_its_parts() {
        let lists = ["n1", "a-1,b-2", "gpu[008-010,02],x", "rack[2,4]-n[1-3]-ib", "", "n[1-2", "n[]"];
        let firsts = lists.map(|list| super::first(list).unwrap_or("?".into()));
        assert_eq!(firsts, ["n1", "a-1", "gpu008", "rack2-n1-ib", "?", "?", "?"]);
    }
}
