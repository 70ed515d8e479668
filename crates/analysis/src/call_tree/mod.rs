//! Call trees: each distinct path of labels from a root is one numbered node.
//!
//! The tree holds only the shape. Its users keep their sums in lists of their own, by node.

mod times;

use std::hash::Hash;
use std::iter::successors;

use rustc_hash::FxHashMap;

pub use self::times::{Edges, Sink, SpanSink, Times, sum_playback, sum_spans};

/// Nodes are numbered from the root's 0, and a node has a higher number than its parent.
pub type NodeId = u32;

pub const ROOT: NodeId = 0;

struct Node<L> {
    label: L,
    /// The root is its own parent.
    parent: NodeId,
    /// In these three links the root's number stands for none.
    first_child: NodeId,
    last_child: NodeId,
    next_sibling: NodeId,
}

pub struct CallTree<L> {
    nodes: Vec<Node<L>>,
    children: FxHashMap<(NodeId, L), NodeId>,
}

impl<L: Copy + Eq + Hash> CallTree<L> {
    pub fn new(root: L) -> Self {
        Self {
            nodes: vec![Node::new(root, ROOT)],
            children: FxHashMap::default(),
        }
    }

    /// The number of nodes, with the root.
    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn label(&self, node: NodeId) -> L {
        self.nodes[node as usize].label
    }

    pub fn parent(&self, node: NodeId) -> NodeId {
        self.nodes[node as usize].parent
    }

    /// Each node's label, in the order of their numbers.
    pub fn labels(&self) -> impl Iterator<Item = L> {
        self.nodes.iter().map(|node| node.label)
    }

    #[inline]
    pub fn find_child(&self, parent: NodeId, label: L) -> Option<NodeId> {
        self.children.get(&(parent, label)).copied()
    }

    /// Adds a node. The parent must have no child with this label yet.
    pub fn add_child(&mut self, parent: NodeId, label: L) -> NodeId {
        let child = self.nodes.len() as NodeId;
        self.nodes.push(Node::new(label, parent));
        self.children.insert((parent, label), child);
        match std::mem::replace(&mut self.nodes[parent as usize].last_child, child) {
            ROOT => self.nodes[parent as usize].first_child = child,
            sibling => self.nodes[sibling as usize].next_sibling = child,
        }
        child
    }

    /// A node's children, in the order in which they were added.
    pub fn children(&self, node: NodeId) -> impl Iterator<Item = NodeId> {
        successors(link(self.nodes[node as usize].first_child), |child| {
            link(self.nodes[*child as usize].next_sibling)
        })
    }

    /// The labels on the way from the root to a node, without the root's.
    pub fn path(&self, node: NodeId) -> Vec<L> {
        let upwards = successors(link(node), |node| link(self.parent(*node)));
        let mut path: Vec<_> = upwards.map(|node| self.label(node)).collect();
        path.reverse();
        path
    }

    /// Every node with its depth, each before its children. The root has depth 0.
    pub fn depth_first(&self) -> impl Iterator<Item = (NodeId, usize)> {
        successors(Some((ROOT, 0)), |&(node, depth)| {
            if let Some(child) = link(self.nodes[node as usize].first_child) {
                return Some((child, depth + 1));
            }
            let upwards = successors(link(node), |node| link(self.parent(*node)));
            upwards.enumerate().find_map(|(climbed, node)| {
                Some((
                    link(self.nodes[node as usize].next_sibling)?,
                    depth - climbed,
                ))
            })
        })
    }
}

impl<L> Node<L> {
    fn new(label: L, parent: NodeId) -> Self {
        Self {
            label,
            parent,
            first_child: ROOT,
            last_child: ROOT,
            next_sibling: ROOT,
        }
    }
}

fn link(node: NodeId) -> Option<NodeId> {
    (node != ROOT).then_some(node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nodes_come_depth_first_in_whatever_order_they_were_added() {
        let mut tree = CallTree::new('r');
        let a = tree.add_child(ROOT, 'a');
        let b = tree.add_child(ROOT, 'b');
        tree.add_child(b, 'e');
        let c = tree.add_child(a, 'c');
        let d = tree.add_child(c, 'd');
        let visits = tree
            .depth_first()
            .map(|(node, depth)| format!("{}{depth}", tree.label(node)));
        assert_eq!(visits.collect::<String>(), "r0a1c2d3b1e2");
        assert_eq!(tree.path(d), ['a', 'c', 'd']);
        assert_eq!(Vec::from_iter(tree.children(ROOT)), [a, b]);
        assert_eq!(tree.find_child(b, 'c'), None);
    }
}
