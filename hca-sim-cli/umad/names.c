/* The names of wire codes, spelt as programs get them from the real library. */

#include <arpa/inet.h>

#include "internal.h"

#define UNKNOWN "<unknown>"

enum { CLASS_SUBNET = 0x01, CLASS_SA = 0x03, CLASS_CM = 0x07, CLASS_DIRECTED = 0x81 };

struct name {
	uint16_t code;
	const char *text;
};

static const struct name classes[] = {
	{ 0x01, "Subn" },
	{ 0x03, "SubnAdm" },
	{ 0x04, "Perf" },
	{ 0x05, "BM" },
	{ 0x06, "DevMgt" },
	{ 0x07, "ComMgt" },
	{ 0x08, "SNMP" },
	{ 0x10, "DevAdm" },
	{ 0x11, "BootMgt" },
	{ 0x12, "BIS" },
	{ 0x21, "CongestionManagment" },
	{ 0x81, "Subn" },
	{ 0, NULL },
};

static const struct name methods[] = {
	{ 0x01, "Get" },
	{ 0x02, "Set" },
	{ 0x03, "Send" },
	{ 0x05, "Trap" },
	{ 0x06, "Report" },
	{ 0x07, "TrapRepress" },
	{ 0x81, "GetResp" },
	{ 0x86, "ReportResp" },
	{ 0, NULL },
};

static const struct name sa_methods[] = {
	{ 0x12, "GetTable" },
	{ 0x13, "GetTraceTable" },
	{ 0x14, "GetMulti" },
	{ 0x15, "Delete" },
	{ 0x92, "GetTableResp" },
	{ 0x94, "GetMultiResp" },
	{ 0x95, "DeleteResp" },
	{ 0, NULL },
};

static const struct name statuses[] = {
	{ 0x04, "Bad Version" },
	{ 0x08, "Method not supported" },
	{ 0x0c, "Method/Attribute combo not supported" },
	{ 0x1c, "Invalid attribute/modifier field" },
	{ 0, NULL },
};

static const struct name sa_statuses[] = {
	{ 0x00, "Success" },
	{ 0x01, "No Resources" },
	{ 0x02, "Request Invalid" },
	{ 0x03, "No Records" },
	{ 0x04, "Too Many Records" },
	{ 0x05, "Invalid GID" },
	{ 0x06, "Insufficient Components" },
	{ 0x07, "Request Denied" },
	{ 0x08, "Priority Suggested" },
	{ 0, NULL },
};

static const struct name attributes[] = {
	{ 0x01, "Class Port Info" },
	{ 0x02, "Notice" },
	{ 0x03, "Inform Info" },
	{ 0, NULL },
};

static const struct name subnet_attributes[] = {
	{ 0x10, "NodeDescription" },
	{ 0x11, "NodeInfo" },
	{ 0x12, "SwitchInfo" },
	{ 0x14, "GUIDInfo" },
	{ 0x15, "PortInfo" },
	{ 0x16, "P_KeyTable" },
	{ 0x17, "SLtoVLMappingTable" },
	{ 0x18, "VLArbitrationTable" },
	{ 0x19, "LinearForwardingTable" },
	{ 0x1a, "RandomForwardingTable" },
	{ 0x1b, "MulticastForwardingTable" },
	{ 0x1c, "LinkSpeedWidthPairsTable" },
	{ 0x1d, "VendorSpecificMadsTable" },
	{ 0x1e, "HierarchyInfo" },
	{ 0x20, "SMInfo" },
	{ 0x30, "VendorDiag" },
	{ 0x31, "LedInfo" },
	{ 0x32, "CableInfo" },
	{ 0x33, "PortInfoExtended" },
	{ 0, NULL },
};

static const struct name sa_attributes[] = {
	{ 0x11, "NodeRecord" },
	{ 0x12, "PortInfoRecord" },
	{ 0x13, "SLtoVLMappingTableRecord" },
	{ 0x14, "SwitchInfoRecord" },
	{ 0x15, "LinearForwardingTableRecord" },
	{ 0x16, "RandomForwardingTableRecord" },
	{ 0x17, "MulticastForwardingTableRecord" },
	{ 0x18, "SMInfoRecord" },
	{ 0x19, "LinkSpeedWidthPairsTableRecord" },
	{ 0x20, "LinkRecord" },
	{ 0x30, "GuidInfoRecord" },
	{ 0x31, "ServiceRecord" },
	{ 0x33, "P_KeyTableRecord" },
	{ 0x35, "PathRecord" },
	{ 0x36, "VLArbitrationTableRecord" },
	{ 0x38, "MCMemberRecord" },
	{ 0x39, "TraceRecord" },
	{ 0x3a, "MultiPathRecord" },
	{ 0x3b, "ServiceAssociationRecord" },
	{ 0x3c, "HierarchyInfoRecord" },
	{ 0x3d, "CableInfoRecord" },
	{ 0x3e, "PortInfoExtendedRecord" },
	{ 0xf3, "InformInfoRecord" },
	{ 0, NULL },
};

static const struct name cm_attributes[] = {
	{ 0x10, "ConnectRequest" },
	{ 0x11, "MsgRcptAck" },
	{ 0x12, "ConnectReject" },
	{ 0x13, "ConnectReply" },
	{ 0x14, "ReadyToUse" },
	{ 0x15, "DisconnectRequest" },
	{ 0x16, "DisconnectReply" },
	{ 0x17, "ServiceIDResReq" },
	{ 0x18, "ServiceIDResReqResp" },
	{ 0x19, "LoadAlternatePath" },
	{ 0x1a, "AlternatePathResponse" },
	{ 0x1b, "SuggestAlternatePath" },
	{ 0x1c, "SuggestPathResponse" },
	{ 0, NULL },
};

static const char *look_up(const struct name *names, unsigned code, const char *otherwise)
{
	for (; names->text; names++)
		if (names->code == code)
			return names->text;
	return otherwise;
}

const char *umad_class_str(uint8_t class)
{
	const char *range = class >= 0x10 && class <= 0x2f ? "Application" : "Vendor";

	return look_up(classes, class, class >= 0x09 && class <= 0x4f ? range : UNKNOWN);
}

const char *umad_method_str(uint8_t class, uint8_t method)
{
	const char *common = look_up(methods, method, UNKNOWN);

	return class == CLASS_SA ? look_up(sa_methods, method, common) : common;
}

const char *umad_attribute_str(uint8_t class, uint16_t big_endian_id)
{
	unsigned id = ntohs(big_endian_id);
	const char *common = look_up(attributes, id, UNKNOWN);

	if (class == CLASS_SUBNET || class == CLASS_DIRECTED)
		return look_up(subnet_attributes, id, common);
	if (class == CLASS_SA)
		return look_up(sa_attributes, id, common);
	return class == CLASS_CM ? look_up(cm_attributes, id, common) : common;
}

const char *umad_common_mad_status_str(uint16_t big_endian_status)
{
	unsigned status = ntohs(big_endian_status);

	if (status & 3)
		return status & 1 ? "Busy" : "Redirection required";
	return look_up(statuses, status & 0x1c, "Success");
}

const char *umad_sa_mad_status_str(uint16_t big_endian_status)
{
	return look_up(sa_statuses, ntohs(big_endian_status) >> 8, "Undefined Error");
}
