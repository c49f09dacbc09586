//! Adds a member as a learner, which gets the keys from the seed, then promotes and proves it.
//!
//! etcd's own member list says how far an earlier run had got.

use etcd_client::{Client, Member, MemberAddOptions};
use k8s_openapi::api::core::v1::Pod;
use serde_json::json;

use super::Swap;
use crate::etcd::member::{Answer, CALL_TIMEOUT, Trouble, within};
use crate::failure::Result;
use crate::k8s;

impl Swap<'_> {
    pub async fn regrow(self, index: usize) -> Result<()> {
        let (choices, database, target) = (self.choices(), self.database, self.target().await?);
        let (seed, joiner) = (&choices.layout.members[0].contact, &choices.layout.members[index]);
        let (pod, urls) = (&joiner.contact.pod, &joiner.peer.urls);
        let listed = async |client: &mut Client| -> Answer<Option<Member>> {
            let list = within(CALL_TIMEOUT, client.member_list()).await?;
            Ok(list.members().iter().find(|member| member.peer_urls().iter().any(|url| urls.contains(url))).cloned())
        };

        // etcd refuses this until its voters have been in contact for five seconds.
        let add = async |client: Answer<Client>, _: Option<&Pod>| {
            let mut client = client?;
            if listed(&mut client).await?.is_none() {
                within(CALL_TIMEOUT, client.member_add(urls, Some(MemberAddOptions::new().with_is_learner()))).await?;
            }
            Ok(())
        };
        database.eventually(seed, &target.access, &format!("{} to admit {pod} as a learner", seed.pod), add).await?;

        self.describe_cluster(index + 1).await?;
        // Made by us, so that one which has come back from elsewhere, with old data, is noticed.
        k8s::create_own(&database.api(), &self.member_claim(&target.workload, index)).await?;
        k8s::merge(&database.workloads(choices.is_kubedb), database.name(), json!({"spec": {"replicas": index + 1}}))
            .await?;

        // A learner serves no client until it has loaded the keys. Promoted sooner, it would stall a cluster of two.
        let status = async |client: Answer<Client>| within(CALL_TIMEOUT, client?.status()).await;
        let serves = async |client, _: Option<&Pod>| match status(client).await {
            Ok(_) | Err(Trouble::Denied(_) | Trouble::Busy(_)) => Ok(()),
            Err(trouble) => Err(trouble),
        };
        database.eventually(&joiner.contact, &target.access, &format!("{pod} to receive the keys"), serves).await?;

        let promote = async |client: Answer<Client>, _: Option<&Pod>| {
            let mut client = client?;
            if let Some(learner) = listed(&mut client).await?.filter(Member::is_learner) {
                within(CALL_TIMEOUT, client.member_promote(learner.id())).await?;
            }
            Ok(())
        };
        database.eventually(seed, &target.access, &format!("{} to promote {pod}", seed.pod), promote).await?;
        self.prove(index).await
    }
}
