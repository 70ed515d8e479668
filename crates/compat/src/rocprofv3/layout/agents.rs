//! A process's devices as AMD's agents: the CPU is node 0, and the GPUs follow in the order of
//! their labels.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde_json::{Map, Value, json};

use crate::processor::Processor;

/// How the files name an agent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AgentIndex {
    /// By its node, as in `Agent 1`.
    #[default]
    Node,
    /// By its kind and its index among those, as in `GPU 0`.
    ByType,
}

#[rustfmt::skip]
pub const COLUMNS: [&str; 53] = [
    "Node_Id", "Logical_Node_Id", "Agent_Type", "Cpu_Cores_Count", "Simd_Count", "Cpu_Core_Id_Base",
    "Simd_Id_Base", "Max_Waves_Per_Simd", "Lds_Size_In_Kb", "Gds_Size_In_Kb", "Num_Gws", "Wave_Front_Size",
    "Num_Xcc", "Cu_Count", "Array_Count", "Num_Shader_Banks", "Simd_Arrays_Per_Engine", "Cu_Per_Simd_Array",
    "Simd_Per_Cu", "Max_Slots_Scratch_Cu", "Gfx_Target_Version", "Vendor_Id", "Device_Id", "Location_Id", "Domain",
    "Drm_Render_Minor", "Num_Sdma_Engines", "Num_Sdma_Xgmi_Engines", "Num_Sdma_Queues_Per_Engine", "Num_Cp_Queues",
    "Max_Engine_Clk_Ccompute", "Max_Engine_Clk_Fcompute", "Sdma_Fw_Version", "Fw_Version", "Capability",
    "Cu_Per_Engine", "Max_Waves_Per_Cu", "Family_Id", "Workgroup_Max_Size", "Grid_Max_Size", "Local_Mem_Size",
    "Hive_Id", "Gpu_Id", "Workgroup_Max_Dim_X", "Workgroup_Max_Dim_Y", "Workgroup_Max_Dim_Z", "Grid_Max_Dim_X",
    "Grid_Max_Dim_Y", "Grid_Max_Dim_Z", "Name", "Vendor_Name", "Product_Name", "Model_Name",
];

pub struct Agent {
    pub node: usize,
    /// The device's label in the trace, or `None` for the CPU.
    pub device: Option<Arc<str>>,
    pub product: String,
    cores: usize,
}

/// Makes the agents of a process from its devices' labels and product names. The CPU is described
/// only if the process ran on this host.
pub fn list(devices: &BTreeMap<Arc<str>, String>, host: &str) -> Vec<Agent> {
    let is_here = lanescope_sys::host::name() == host;
    let Processor { model, cores, .. } = is_here.then(Processor::of_this_host).unwrap_or_default();
    let cpu = Agent {
        node: 0,
        device: None,
        product: model.unwrap_or("CPU".into()),
        cores: cores.max(1),
    };

    let mut devices: Vec<_> = devices.iter().collect();
    devices.sort_by_key(|(label, _)| label.len());
    let gpus = (1..).zip(devices).map(|(node, (label, product))| Agent {
        node,
        device: Some(label.clone()),
        product: product.clone(),
        cores: 0,
    });
    std::iter::once(cpu).chain(gpus).collect()
}

impl Agent {
    pub fn kind(&self) -> &'static str {
        if self.device.is_some() { "GPU" } else { "CPU" }
    }

    pub fn index_in_kind(&self) -> usize {
        self.node.saturating_sub(1)
    }

    /// Gives the word and the number that name the agent, such as `Agent` and 1.
    pub fn label(&self, index: AgentIndex) -> (&'static str, usize) {
        if index == AgentIndex::Node {
            ("Agent", self.node)
        } else {
            (self.kind(), self.index_in_kind())
        }
    }

    /// The label that the device gets when a file with its [label](Self::label) is imported again.
    pub fn label_when_read(&self, index: AgentIndex) -> String {
        let (word, number) = self.label(index);
        if index == AgentIndex::Node {
            number.to_string()
        } else {
            format!("{word} {number}")
        }
    }

    /// Gives the value of one of the [`COLUMNS`]. A trace does not hold a device's sizes, so they
    /// are 0, or 1 where AMD's readers recognise a GPU by them.
    pub fn value(&self, column: &str) -> Value {
        let vendor = || {
            ["AMD", "NVIDIA", "Intel"]
                .into_iter()
                .find(|vendor| self.product.contains(vendor))
        };
        match column {
            "Node_Id" | "Logical_Node_Id" => self.node.into(),
            "Agent_Type" => self.kind().into(),
            "Cpu_Cores_Count" => self.cores.into(),
            "Simd_Count" | "Max_Waves_Per_Simd" => u8::from(self.device.is_some()).into(),
            "Name" | "Product_Name" => self.product[..].into(),
            "Vendor_Name" => vendor().unwrap_or_default().into(),
            "Model_Name" => self
                .device
                .as_ref()
                .map(|label| format!("device {label}"))
                .unwrap_or_default()
                .into(),
            _ => 0.into(),
        }
    }

    pub fn to_json(&self) -> Value {
        let plain = COLUMNS
            .iter()
            .filter(|column| !column.contains("_Dim_") && **column != "Agent_Type");
        let mut object: Map<_, _> = plain
            .map(|column| (column.to_lowercase(), self.value(column)))
            .collect();
        let is_gpu = i64::from(self.device.is_some());
        let no_size = json!({"x": 0, "y": 0, "z": 0});
        let rest = json!({
            "size": 312, "id": {"handle": self.node}, "type": 1 + is_gpu,
            "logical_node_type_id": self.index_in_kind(), "gpu_index": self.node as i64 - 1,
            "workgroup_max_dim": no_size, "grid_max_dim": no_size,
            "sdma_fw_version": {}, "fw_version": {}, "capability": {}, "uuid": {"bytes": []},
            "runtime_visibility": {"hsa": 1, "hip": is_gpu, "rccl": is_gpu, "rocdecode": is_gpu},
            "mem_banks": [], "caches": [], "io_links": [],
            "mem_banks_count": 0, "caches_count": 0, "io_links_count": 0,
        });
        object.extend(rest.as_object().cloned().unwrap_or_default());
        object.into()
    }
}
