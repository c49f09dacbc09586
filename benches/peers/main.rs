//! stepback and its peers on the same work, in turns, on the test cluster. `docs/performance.md` has the method.

mod etcd;
#[allow(dead_code, reason = "the tests use the rest")]
#[path = "../../tests/e2e"]
mod e2e {
    pub mod lab;
}
mod race;
mod relay;
mod sets;
mod ways;
mod wide;

use self::e2e::lab;

#[tokio::main]
async fn main() {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    if let [command, endpoint, key, folder] = &words[..]
        && command == etcd::STAGE
    {
        return etcd::stage(endpoint, key, folder).await;
    }
    let is_wanted = |name: &str| words.is_empty() || words.iter().any(|word| word == name);
    println!("| Work | Who | Median | Its time over stepback's | Peak memory | Runs |\n|---|---|---|---|---|---|");
    if is_wanted("small") {
        sets::small().await;
    }
    if is_wanted("5000") {
        sets::many(5_000).await;
    }
    if is_wanted("etcd") {
        etcd::gigabyte().await;
    }
    if is_wanted("downtime") {
        etcd::downtimes().await;
    }
    if is_wanted("verify") {
        sets::gigabyte().await;
    }
    if is_wanted("50000") {
        sets::many(50_000).await;
    }
    if is_wanted("8gb") {
        etcd::eight_gigabytes().await;
    }
    println!("\n{}", wide::HEAD);
    if is_wanted("wide-sets") {
        wide::sets().await;
    }
    if is_wanted("wide-lists") {
        wide::lists().await;
    }
    if is_wanted("wide-etcd") {
        wide::databases().await;
    }
}
