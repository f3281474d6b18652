//! What keeps a revoked node from enrolling again with a token that is older than its revocation.
//!
//! The store bars the node's name, and a workload's subject. A restore would lose those bars and keep the standing
//! tokens, so the record lists an id for each, which a restored region bars in turn.

use tenantry_core::record::VoidedTokens;
use tenantry_core::{Fingerprint, Identity};

use crate::NodeInfo;
use crate::error::Result;
use crate::store::Tokens;
use crate::tokens::StoredToken;
use crate::view::{Change, State};

/// What tells the id of a bar from that of a token, which is hexadecimal.
const PREFIX: &str = "-";

impl State {
    fn bar_id(&self, parts: [&str; 2]) -> String {
        format!("{PREFIX}{:.14}", Fingerprint::of([&self.salt, parts[0], parts[1]].join("\n").as_bytes()).to_string())
    }

    pub(crate) fn name_bar(&self, Identity { tenant, agent, .. }: &Identity) -> String {
        self.bar_id([tenant.as_str(), agent.as_str()])
    }

    /// It counts only where workloads choose their names, since barring the name would not stop such a workload.
    pub(crate) fn subject_bar(&self, node: &NodeInfo) -> Option<String> {
        node.subject.as_ref().map(|subject| self.bar_id([&node.token, subject]))
    }
}

impl Change<'_> {
    /// Bars the names and the subjects of revoked nodes.
    pub(crate) fn bar(&self, node: &NodeInfo) -> Result<()> {
        self.store.bar_name(&node.identity.tenant, &node.identity.agent)?;
        self.view.state.subject_bar(node).map_or(Ok(()), |id| self.store.bar_id(&id))
    }

    /// What the record must list about the bars on `nodes`, which are of one tenant. With no standing token, a restore
    /// leaves nothing that could enrol them.
    pub(crate) fn bars_to_list(&self, nodes: &[NodeInfo]) -> Result<VoidedTokens> {
        let (mut listed, state) = (VoidedTokens::default(), &self.view.state);
        if let Some(first) = nodes.first()
            && self.store.tokens(Tokens::OfTenant(&first.identity.tenant))?.iter().any(StoredToken::is_standing)
        {
            let ids = nodes.iter().flat_map(|node| [Some(state.name_bar(&node.identity)), state.subject_bar(node)]);
            listed.add(ids.flatten(), self.millis);
        }
        Ok(listed)
    }

    /// Puts back the bars that `lost` lists and `known` lacks.
    pub(crate) fn bar_again(&self, lost: &VoidedTokens, known: &VoidedTokens) -> Result<()> {
        lost.beyond(known).filter(|id| id.starts_with(PREFIX)).try_for_each(|id| self.store.bar_id(id))
    }
}
