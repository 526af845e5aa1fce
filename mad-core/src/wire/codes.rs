//! The codes in a MAD's header.

code! {
    /// A management class.
    pub struct Class(u8) {
        SUBNET_LID_ROUTED = 0x01, "Subn";
        SUBNET_ADMINISTRATION = 0x03, "SubnAdm";
        PERFORMANCE = 0x04, "Perf";
        BASEBOARD = 0x05, "BM";
        DEVICE_MANAGEMENT = 0x06, "DevMgt";
        CONNECTION_MANAGEMENT = 0x07, "CM";
        SUBNET_DIRECTED_ROUTE = 0x81, "SubnDR";
    }
}

impl Class {
    /// Whether its MADs are SMPs, which travel between QP0s.
    pub const fn is_subnet_management(self) -> bool {
        matches!(self, Self::SUBNET_LID_ROUTED | Self::SUBNET_DIRECTED_ROUTE)
    }

    /// Whether it is one of the vendor classes 0x30 to 0x4f, which an OUI divides further.
    pub(crate) const fn has_oui(self) -> bool {
        matches!(self.0, 0x30..=0x4f)
    }
}

code! {
    /// A method, with the response bit.
    pub struct Method(u8) {
        GET = 0x01, "Get";
        SET = 0x02, "Set";
        SEND = 0x03, "Send";
        TRAP = 0x05, "Trap";
        REPORT = 0x06, "Report";
        TRAP_REPRESS = 0x07, "TrapRepress";
        GET_TABLE = 0x12, "GetTable";
        DELETE = 0x15, "Delete";
        GET_RESPONSE = 0x81, "GetResp";
        REPORT_RESPONSE = 0x86, "ReportResp";
        GET_TABLE_RESPONSE = 0x92, "GetTableResp";
        DELETE_RESPONSE = 0x95, "DeleteResp";
    }
}

impl Method {
    pub(crate) const RESPONSE_BIT: u8 = 0x80;

    /// The method that answers this one.
    #[must_use]
    pub const fn response(self) -> Self {
        match self {
            Self::SET => Self::GET_RESPONSE,
            Self::TRAP => Self::TRAP_REPRESS,
            _ => Self(self.0 | Self::RESPONSE_BIT),
        }
    }
}

code! {
    /// The status of a response. The upper byte belongs to the class.
    pub struct Status(u16) {
        OK = 0x0000, "ok";
        BUSY = 0x0001, "busy";
        REDIRECT = 0x0002, "redirect";
        BAD_VERSION = 0x0004, "unsupported class version";
        UNSUPPORTED_METHOD = 0x0008, "unsupported method";
        UNSUPPORTED_ATTRIBUTE = 0x000c, "unsupported method and attribute";
        INVALID_FIELD = 0x001c, "invalid attribute value or modifier";
    }
}

/// The values of the subnet administration class.
impl Status {
    /// The SA is short of memory.
    pub const SA_NO_RESOURCES: Self = Self(0x0100);
    /// The request is wrong.
    pub const SA_INVALID_REQUEST: Self = Self(0x0200);
    /// No record matches.
    pub const SA_NO_RECORDS: Self = Self(0x0300);
    /// More than one record matches a Get.
    pub const SA_TOO_MANY_RECORDS: Self = Self(0x0400);
    /// A GID is not one of the subnet's.
    pub const SA_INVALID_GID: Self = Self(0x0500);
    /// The request gives too few fields.
    pub const SA_INSUFFICIENT_COMPONENTS: Self = Self(0x0600);
    /// The sender may not ask this.
    pub const SA_DENIED: Self = Self(0x0700);
}

/// Names an attribute. Apart from the first two, a number means something only within a class.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AttributeId(u16);

macro_rules! attribute_ids {
    ($($class:pat => {$($constant:ident = $value:literal, $label:literal;)*})*) => {
        impl AttributeId {
            $($(
                #[doc = concat!($label, " (", stringify!($value), ").")]
                pub const $constant: Self = Self($value);
            )*)*

            /// What the attribute is called in `class`, if this crate knows it.
            pub const fn name(self, class: Class) -> Option<&'static str> {
                match (class, self.0) {
                    $($(($class, $value) => Some($label),)*)*
                    _ => None,
                }
            }
        }
    };
}

attribute_ids! {
    _ => {
        CLASS_PORT_INFO = 0x0001, "ClassPortInfo";
        NOTICE = 0x0002, "Notice";
    }
    Class::SUBNET_LID_ROUTED | Class::SUBNET_DIRECTED_ROUTE => {
        NODE_DESCRIPTION = 0x0010, "NodeDescription";
        NODE_INFO = 0x0011, "NodeInfo";
        SWITCH_INFO = 0x0012, "SwitchInfo";
        GUID_INFO = 0x0014, "GUIDInfo";
        PORT_INFO = 0x0015, "PortInfo";
        PKEY_TABLE = 0x0016, "P_KeyTable";
        SL_TO_VL_TABLE = 0x0017, "SLtoVLMappingTable";
        VL_ARBITRATION_TABLE = 0x0018, "VLArbitrationTable";
        LINEAR_FORWARDING_TABLE = 0x0019, "LinearForwardingTable";
        MULTICAST_FORWARDING_TABLE = 0x001b, "MulticastForwardingTable";
        SM_INFO = 0x0020, "SMInfo";
        MLNX_EXT_PORT_INFO = 0xff90, "MlnxExtPortInfo";
    }
    Class::SUBNET_ADMINISTRATION => {
        INFORM_INFO = 0x0003, "InformInfo";
        NODE_RECORD = 0x0011, "NodeRecord";
        SERVICE_RECORD = 0x0031, "ServiceRecord";
        PATH_RECORD = 0x0035, "PathRecord";
        MC_MEMBER_RECORD = 0x0038, "MCMemberRecord";
    }
    Class::CONNECTION_MANAGEMENT => {
        CM_REQ = 0x0010, "REQ";
        CM_MRA = 0x0011, "MRA";
        CM_REJ = 0x0012, "REJ";
        CM_REP = 0x0013, "REP";
        CM_RTU = 0x0014, "RTU";
        CM_DREQ = 0x0015, "DREQ";
        CM_DREP = 0x0016, "DREP";
        CM_SIDR_REQ = 0x0017, "SIDR_REQ";
        CM_SIDR_REP = 0x0018, "SIDR_REP";
        CM_LAP = 0x0019, "LAP";
        CM_APR = 0x001a, "APR";
    }
    Class::PERFORMANCE => {
        PORT_COUNTERS = 0x0012, "PortCounters";
        PORT_COUNTERS_EXTENDED = 0x001d, "PortCountersExtended";
    }
}

impl AttributeId {
    /// Wraps any value, named or not.
    pub const fn new(value: u16) -> Self {
        Self(value)
    }

    /// The number that stands for it.
    pub const fn get(self) -> u16 {
        self.0
    }
}

impl core::fmt::Display for AttributeId {
    fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
        write!(f, "{:#06x}", self.0)
    }
}

debug_as_display!(AttributeId);
scalar_field!(AttributeId, u16, Self, AttributeId::get);
