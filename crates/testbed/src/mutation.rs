//! Seeded damage to good input.

/// `MUTATION_SECONDS` keeps each test going for that long instead, with the same seeds first.
pub fn seeds() -> impl Iterator<Item = u64> {
    let seconds = std::env::var("MUTATION_SECONDS").ok().map(|seconds| seconds.parse().unwrap());
    let start = std::time::Instant::now();
    (0..).take_while(move |&seed| seconds.map_or(seed < 1_000, |seconds| start.elapsed().as_secs() < seconds))
}

/// `bytes` must not be empty.
pub fn mutate(mut bytes: Vec<u8>, random: &mut fastrand::Rng) -> Vec<u8> {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..bytes.len());
        let end = (at + random.usize(..12)).min(bytes.len() - 1).max(at);
        match random.u8(..6) {
            0 => bytes[at] ^= 1 << random.u8(..8),
            1 => bytes[at] = random.choice(*b"\0\x01\x7f\x80\xc3\xff/+#%\"{[\\.").unwrap(),
            2 => bytes.insert(at, random.u8(..)),
            3 => drop(bytes.drain(at..end)),
            4 => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
            _ => bytes[at] = random.u8(..),
        }
    }
    bytes
}
