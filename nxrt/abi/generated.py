"""ORT's slot numbers, signatures, layouts and enums. Written by scripts/generate_abi.py."""

from enum import IntEnum

API_VERSION = 24

FUNCTIONS: dict[str, dict[str, tuple[int, str]]] = {
    "OrtApiBase": {
        "GetApi": (0, "ptr(uint32)"),
        "GetVersionString": (1, "str()"),
    },
    "OrtApi": {
        "CreateStatus": (0, "status(int, str)"),
        "GetErrorMessage": (2, "str(status)"),
        "GetTensorMutableData": (51, "status(ptr, ptr)"),
        "CastTypeInfoToTensorInfo": (55, "status(ptr, ptr)"),
        "GetOnnxTypeFromTypeInfo": (56, "status(ptr, ptr)"),
        "GetTensorElementType": (60, "status(ptr, ptr)"),
        "GetDimensionsCount": (61, "status(ptr, ptr)"),
        "GetDimensions": (62, "status(ptr, ptr, size)"),
        "GetSymbolicDimensions": (63, "status(ptr, ptr, size)"),
        "KernelContext_GetInput": (90, "status(ptr, size, ptr)"),
        "KernelContext_GetOutput": (91, "status(ptr, size, ptr, size, ptr)"),
        "ReleaseStatus": (93, "void(ptr)"),
        "ReleaseValue": (96, "void(ptr)"),
        "Logger_LogMessage": (247, "status(ptr, int, str, ptr, int, str)"),
        "ReadOpAttr": (272, "status(ptr, int, ptr, size, ptr)"),
        "KernelContext_ParallelFor": (274, "status(ptr, ptr, size, size, ptr)"),
        "GetValueInfoName": (289, "status(ptr, ptr)"),
        "GetValueInfoTypeInfo": (290, "status(ptr, ptr)"),
        "GetKeyValuePairs": (298, "void(ptr, ptr, ptr, ptr)"),
        "ReleaseKeyValuePairs": (300, "void(ptr)"),
        "HardwareDevice_Type": (307, "int(ptr)"),
        "GetEpApi": (317, "ptr()"),
        "ValueInfo_GetInitializerValue": (326, "status(ptr, ptr)"),
        "ValueInfo_IsConstantInitializer": (331, "status(ptr, ptr)"),
        "Graph_GetName": (333, "status(ptr, ptr)"),
        "Graph_GetNumInputs": (338, "status(ptr, ptr)"),
        "Graph_GetInputs": (339, "status(ptr, ptr, size)"),
        "Graph_GetNumOutputs": (340, "status(ptr, ptr)"),
        "Graph_GetOutputs": (341, "status(ptr, ptr, size)"),
        "Graph_GetNumNodes": (344, "status(ptr, ptr)"),
        "Graph_GetNodes": (345, "status(ptr, ptr, size)"),
        "Graph_GetParentNode": (346, "status(ptr, ptr)"),
        "Node_GetName": (349, "status(ptr, ptr)"),
        "Node_GetOperatorType": (350, "status(ptr, ptr)"),
        "Node_GetDomain": (351, "status(ptr, ptr)"),
        "Node_GetSinceVersion": (352, "status(ptr, ptr)"),
        "Node_GetNumInputs": (353, "status(ptr, ptr)"),
        "Node_GetInputs": (354, "status(ptr, ptr, size)"),
        "Node_GetNumOutputs": (355, "status(ptr, ptr)"),
        "Node_GetOutputs": (356, "status(ptr, ptr, size)"),
        "Node_GetNumImplicitInputs": (357, "status(ptr, ptr)"),
        "Node_GetImplicitInputs": (358, "status(ptr, ptr, size)"),
        "Node_GetNumAttributes": (359, "status(ptr, ptr)"),
        "Node_GetAttributes": (360, "status(ptr, ptr, size)"),
        "OpAttr_GetTensorAttributeAsOrtValue": (362, "status(ptr, ptr)"),
        "OpAttr_GetType": (363, "status(ptr, ptr)"),
        "OpAttr_GetName": (364, "status(ptr, ptr)"),
        "Node_GetNumSubgraphs": (365, "status(ptr, ptr)"),
        "Node_GetSubgraphs": (366, "status(ptr, ptr, size, ptr)"),
        "Node_GetEpName": (368, "status(ptr, ptr)"),
        "GetTensorData": (378, "status(ptr, ptr)"),
        "GetSessionOptionsConfigEntries": (379, "status(ptr, ptr)"),
        "TensorTypeAndShape_HasShape": (390, "bool(ptr)"),
        "GetTensorElementTypeAndShapeDataReference": (414, "status(ptr, ptr, ptr, ptr)"),
    },
    "OrtEpApi": {
        "CreateEpDevice": (0, "status(ptr, ptr, ptr, ptr, ptr)"),
        "EpGraphSupportInfo_AddNodesToFuse": (2, "status(ptr, ptr, size, ptr)"),
    },
}

STRUCTS: dict[str, dict[str, str]] = {
    "OrtEp": {
        "ort_version_supported": "uint32",
        "GetName": "str(ptr)",
        "GetCapability": "status(ptr, ptr, ptr)",
        "Compile": "status(ptr, ptr, ptr, size, ptr, ptr)",
        "ReleaseNodeComputeInfos": "void(ptr, ptr, size)",
        "GetPreferredDataLayout": "status(ptr, ptr)",
        "ShouldConvertDataLayoutForOp": "status(ptr, str, str, int, ptr)",
        "SetDynamicOptions": "status(ptr, ptr, ptr, size)",
        "OnRunStart": "status(ptr, ptr)",
        "OnRunEnd": "status(ptr, ptr, bool)",
        "CreateAllocator": "status(ptr, ptr, ptr)",
        "CreateSyncStreamForDevice": "status(ptr, ptr, ptr)",
        "GetCompiledModelCompatibilityInfo": "str(ptr, ptr)",
        "GetKernelRegistry": "status(ptr, ptr)",
        "IsConcurrentRunSupported": "status(ptr, ptr)",
    },
    "OrtEpFactory": {
        "ort_version_supported": "uint32",
        "GetName": "str(ptr)",
        "GetVendor": "str(ptr)",
        "GetSupportedDevices": "status(ptr, ptr, size, ptr, size, ptr)",
        "CreateEp": "status(ptr, ptr, ptr, size, ptr, ptr, ptr)",
        "ReleaseEp": "void(ptr, ptr)",
        "GetVendorId": "uint32(ptr)",
        "GetVersion": "str(ptr)",
        "ValidateCompiledModelCompatibilityInfo": "status(ptr, ptr, size, str, ptr)",
        "CreateAllocator": "status(ptr, ptr, ptr, ptr)",
        "ReleaseAllocator": "void(ptr, ptr)",
        "CreateDataTransfer": "status(ptr, ptr)",
        "IsStreamAware": "bool(ptr)",
        "CreateSyncStreamForDevice": "status(ptr, ptr, ptr, ptr)",
        "GetHardwareDeviceIncompatibilityDetails": "status(ptr, ptr, ptr)",
        "CreateExternalResourceImporterForDevice": "status(ptr, ptr, ptr)",
        "GetNumCustomOpDomains": "status(ptr, ptr)",
        "GetCustomOpDomains": "status(ptr, ptr, size)",
    },
    "OrtNodeComputeInfo": {
        "ort_version_supported": "uint32",
        "CreateState": "status(ptr, ptr, ptr)",
        "Compute": "status(ptr, ptr, ptr)",
        "ReleaseState": "void(ptr, ptr)",
    },
    "OrtNodeFusionOptions": {
        "ort_version_supported": "uint32",
        "drop_constant_initializers": "bool",
    },
}


class ONNXTensorElementDataType(IntEnum):
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT = 1
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8 = 2
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8 = 3
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16 = 4
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16 = 5
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32 = 6
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64 = 7
    ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8
    ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL = 9
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16 = 10
    ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE = 11
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32 = 12
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64 = 13
    ONNX_TENSOR_ELEMENT_DATA_TYPE_COMPLEX64 = 14
    ONNX_TENSOR_ELEMENT_DATA_TYPE_COMPLEX128 = 15
    ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16 = 16
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FN = 17
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E4M3FNUZ = 18
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2 = 19
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT8E5M2FNUZ = 20
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT4 = 21
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT4 = 22
    ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT4E2M1 = 23
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT2 = 24
    ONNX_TENSOR_ELEMENT_DATA_TYPE_INT2 = 25


class ONNXType(IntEnum):
    ONNX_TYPE_UNKNOWN = 0
    ONNX_TYPE_TENSOR = 1
    ONNX_TYPE_SEQUENCE = 2
    ONNX_TYPE_MAP = 3
    ONNX_TYPE_OPAQUE = 4
    ONNX_TYPE_SPARSETENSOR = 5
    ONNX_TYPE_OPTIONAL = 6


class OrtErrorCode(IntEnum):
    ORT_OK = 0
    ORT_FAIL = 1
    ORT_INVALID_ARGUMENT = 2
    ORT_NO_SUCHFILE = 3
    ORT_NO_MODEL = 4
    ORT_ENGINE_ERROR = 5
    ORT_RUNTIME_EXCEPTION = 6
    ORT_INVALID_PROTOBUF = 7
    ORT_MODEL_LOADED = 8
    ORT_NOT_IMPLEMENTED = 9
    ORT_INVALID_GRAPH = 10
    ORT_EP_FAIL = 11
    ORT_MODEL_LOAD_CANCELED = 12
    ORT_MODEL_REQUIRES_COMPILATION = 13
    ORT_NOT_FOUND = 14


class OrtHardwareDeviceType(IntEnum):
    OrtHardwareDeviceType_CPU = 0
    OrtHardwareDeviceType_GPU = 1
    OrtHardwareDeviceType_NPU = 2


class OrtLoggingLevel(IntEnum):
    ORT_LOGGING_LEVEL_VERBOSE = 0
    ORT_LOGGING_LEVEL_INFO = 1
    ORT_LOGGING_LEVEL_WARNING = 2
    ORT_LOGGING_LEVEL_ERROR = 3
    ORT_LOGGING_LEVEL_FATAL = 4


class OrtOpAttrType(IntEnum):
    ORT_OP_ATTR_UNDEFINED = 0
    ORT_OP_ATTR_INT = 1
    ORT_OP_ATTR_INTS = 2
    ORT_OP_ATTR_FLOAT = 3
    ORT_OP_ATTR_FLOATS = 4
    ORT_OP_ATTR_STRING = 5
    ORT_OP_ATTR_STRINGS = 6
    ORT_OP_ATTR_GRAPH = 7
    ORT_OP_ATTR_TENSOR = 8
