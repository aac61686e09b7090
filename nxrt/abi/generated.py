"""ORT's slot numbers, signatures, layouts and enums. Written by scripts/generate_abi.py."""

# fmt: off
# ruff: noqa: E501
from enum import IntEnum

API_VERSION = 24

FUNCTIONS: dict[str, dict[str, tuple[int, str]]] = {
    "OrtApiBase": {
        "GetApi": (0, "ptr(uint32)"),
        "GetVersionString": (1, "str()"),
    },
    "OrtApi": {
        "CreateStatus": (0, "status(int, str)"),
        "GetErrorCode": (1, "int(status)"),
        "GetErrorMessage": (2, "str(status)"),
        "CreateEnv": (3, "status(int, str, ptr)"),
        "CreateSessionOptions": (10, "status(ptr)"),
        "SetOptimizedModelFilePath": (11, "status(ptr, ptr)"),
        "CloneSessionOptions": (12, "status(ptr, ptr)"),
        "DisableCpuMemArena": (19, "status(ptr)"),
        "SetIntraOpNumThreads": (24, "status(ptr, int)"),
        "CreateCustomOpDomain": (26, "status(str, ptr)"),
        "CustomOpDomain_Add": (27, "status(ptr, ptr)"),
        "AddCustomOpDomain": (28, "status(ptr, ptr)"),
        "CreateRunOptions": (39, "status(ptr)"),
        "RunOptionsSetTerminate": (46, "status(ptr)"),
        "CreateTensorWithDataAsOrtValue": (49, "status(ptr, ptr, size, ptr, size, int, ptr)"),
        "GetTensorMutableData": (51, "status(ptr, ptr)"),
        "CastTypeInfoToTensorInfo": (55, "status(ptr, ptr)"),
        "GetOnnxTypeFromTypeInfo": (56, "status(ptr, ptr)"),
        "GetTensorElementType": (60, "status(ptr, ptr)"),
        "GetDimensionsCount": (61, "status(ptr, ptr)"),
        "GetDimensions": (62, "status(ptr, ptr, size)"),
        "GetSymbolicDimensions": (63, "status(ptr, ptr, size)"),
        "CreateCpuMemoryInfo": (69, "status(int, int, ptr)"),
        "AllocatorAlloc": (75, "status(ptr, size, ptr)"),
        "AllocatorFree": (76, "status(ptr, ptr)"),
        "GetAllocatorWithDefaultOptions": (78, "status(ptr)"),
        "KernelContext_GetInput": (90, "status(ptr, size, ptr)"),
        "KernelContext_GetOutput": (91, "status(ptr, size, ptr, size, ptr)"),
        "ReleaseEnv": (92, "void(ptr)"),
        "ReleaseStatus": (93, "void(ptr)"),
        "ReleaseValue": (96, "void(ptr)"),
        "ReleaseRunOptions": (97, "void(ptr)"),
        "ReleaseSessionOptions": (100, "void(ptr)"),
        "ReleaseCustomOpDomain": (101, "void(ptr)"),
        "ModelMetadataLookupCustomMetadataMap": (116, "status(ptr, ptr, str, ptr)"),
        "ReleaseModelMetadata": (118, "void(ptr)"),
        "DisablePerSessionThreads": (120, "status(ptr)"),
        "ReleaseAllocator": (132, "void(ptr)"),
        "AddInitializer": (150, "status(ptr, str, ptr)"),
        "RegisterAllocator": (176, "status(ptr, ptr)"),
        "UnregisterAllocator": (177, "status(ptr, ptr)"),
        "KernelContext_GetGPUComputeStream": (193, "status(ptr, ptr)"),
        "CreateOpAttr": (211, "status(str, ptr, int, int, ptr)"),
        "ReleaseOpAttr": (212, "void(ptr)"),
        "Logger_LogMessage": (247, "status(ptr, int, str, ptr, int, str)"),
        "KernelContext_GetAllocator": (253, "status(ptr, ptr, ptr)"),
        "ReadOpAttr": (272, "status(ptr, int, ptr, size, ptr)"),
        "KernelContext_ParallelFor": (274, "status(ptr, ptr, size, size, ptr)"),
        "GetValueInfoName": (289, "status(ptr, ptr)"),
        "GetValueInfoTypeInfo": (290, "status(ptr, ptr)"),
        "GetModelEditorApi": (291, "ptr()"),
        "CreateKeyValuePairs": (295, "void(ptr)"),
        "AddKeyValuePair": (296, "void(ptr, str, str)"),
        "GetKeyValue": (297, "str(ptr, str)"),
        "GetKeyValuePairs": (298, "void(ptr, ptr, ptr, ptr)"),
        "ReleaseKeyValuePairs": (300, "void(ptr)"),
        "SessionOptionsAppendExecutionProvider_V2": (304, "status(ptr, ptr, ptr, size, ptr, ptr, size)"),
        "HardwareDevice_Type": (307, "int(ptr)"),
        "HardwareDevice_VendorId": (308, "uint32(ptr)"),
        "HardwareDevice_Metadata": (311, "ptr(ptr)"),
        "GetEpApi": (317, "ptr()"),
        "GetTensorSizeInBytes": (318, "status(ptr, ptr)"),
        "CreateMemoryInfo_V2": (320, "status(str, int, uint32, int, int, size, int, ptr)"),
        "ValueInfo_GetInitializerValue": (326, "status(ptr, ptr)"),
        "ValueInfo_GetExternalInitializerInfo": (327, "status(ptr, ptr)"),
        "ValueInfo_IsConstantInitializer": (331, "status(ptr, ptr)"),
        "ValueInfo_IsFromOuterScope": (332, "status(ptr, ptr)"),
        "Graph_GetName": (333, "status(ptr, ptr)"),
        "Graph_GetModelPath": (334, "status(ptr, ptr)"),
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
        "ReleaseExternalInitializerInfo": (369, "void(ptr)"),
        "ExternalInitializerInfo_GetFilePath": (370, "ptr(ptr)"),
        "ExternalInitializerInfo_GetFileOffset": (371, "int64(ptr)"),
        "GetRunConfigEntry": (373, "str(ptr, str)"),
        "GetSharedAllocator": (376, "status(ptr, ptr, ptr)"),
        "GetTensorData": (378, "status(ptr, ptr)"),
        "GetSessionOptionsConfigEntries": (379, "status(ptr, ptr)"),
        "SyncStream_GetHandle": (384, "ptr(ptr)"),
        "Graph_GetModelMetadata": (387, "status(ptr, ptr)"),
        "TensorTypeAndShape_HasShape": (390, "bool(ptr)"),
        "GetTensorElementTypeAndShapeDataReference": (414, "status(ptr, ptr, ptr, ptr)"),
    },
    "OrtEpApi": {
        "CreateEpDevice": (0, "status(ptr, ptr, ptr, ptr, ptr)"),
        "EpGraphSupportInfo_AddNodesToFuse": (2, "status(ptr, ptr, size, ptr)"),
        "EpDevice_AddAllocatorInfo": (5, "status(ptr, ptr)"),
        "MemoryInfo_GetMemoryDevice": (6, "ptr(ptr)"),
        "Value_GetMemoryDevice": (7, "ptr(ptr)"),
        "MemoryDevice_GetDeviceType": (9, "int(ptr)"),
        "MemoryDevice_GetMemoryType": (10, "int(ptr)"),
        "MemoryDevice_GetVendorId": (11, "uint32(ptr)"),
        "MemoryDevice_GetDeviceId": (12, "uint32(ptr)"),
        "CreateHardwareDevice": (16, "status(int, uint32, uint32, str, ptr, ptr)"),
        "ReleaseHardwareDevice": (17, "void(ptr)"),
        "CreateKernelRegistry": (18, "status(ptr)"),
        "KernelRegistry_AddKernel": (20, "status(ptr, ptr, ptr, ptr)"),
        "CreateKernelDefBuilder": (21, "status(ptr)"),
        "ReleaseKernelDefBuilder": (22, "void(ptr)"),
        "KernelDefBuilder_SetOperatorType": (23, "status(ptr, str)"),
        "KernelDefBuilder_SetDomain": (24, "status(ptr, str)"),
        "KernelDefBuilder_SetSinceVersion": (25, "status(ptr, int, int)"),
        "KernelDefBuilder_SetExecutionProvider": (26, "status(ptr, str)"),
        "KernelDefBuilder_SetInputMemType": (27, "status(ptr, size, int)"),
        "KernelDefBuilder_SetOutputMemType": (28, "status(ptr, size, int)"),
        "KernelDefBuilder_Build": (32, "status(ptr, ptr)"),
        "ReleaseKernelDef": (33, "void(ptr)"),
        "CreateProfilingEvent": (65, "status(int, int, int, str, int64, int64, ptr, ptr, size, ptr)"),
        "ReleaseProfilingEvent": (66, "void(ptr)"),
        "ProfilingEventsContainer_AddEvents": (72, "status(ptr, ptr, size)"),
    },
    "OrtModelEditorApi": {
        "CreateNode": (6, "status(str, str, str, ptr, size, ptr, size, ptr, size, ptr)"),
    },
}

NEWER_FUNCTIONS: dict[str, int] = {
    "CreateProfilingEvent": 25,
    "ProfilingEventsContainer_AddEvents": 25,
    "ReleaseProfilingEvent": 25,
}

STRUCTS: dict[str, dict[str, str]] = {
    "OrtAllocator": {
        "version": "uint32",
        "Alloc": "ptr(ptr, size)",
        "Free": "void(ptr, ptr)",
        "Info": "ptr(ptr)",
        "Reserve": "ptr(ptr, size)",
        "GetStats": "status(ptr, ptr)",
        "AllocOnStream": "ptr(ptr, size, ptr)",
        "Shrink": "status(ptr)",
    },
    "OrtCustomOp": {
        "version": "uint32",
        "CreateKernel": "ptr(ptr, ptr, ptr)",
        "GetName": "str(ptr)",
        "GetExecutionProviderType": "str(ptr)",
        "GetInputType": "int(ptr, size)",
        "GetInputTypeCount": "size(ptr)",
        "GetOutputType": "int(ptr, size)",
        "GetOutputTypeCount": "size(ptr)",
        "KernelCompute": "void(ptr, ptr)",
        "KernelDestroy": "void(ptr)",
        "GetInputCharacteristic": "int(ptr, size)",
        "GetOutputCharacteristic": "int(ptr, size)",
        "GetInputMemoryType": "int(ptr, size)",
        "GetVariadicInputMinArity": "int(ptr)",
        "GetVariadicInputHomogeneity": "int(ptr)",
        "GetVariadicOutputMinArity": "int(ptr)",
        "GetVariadicOutputHomogeneity": "int(ptr)",
        "CreateKernelV2": "status(ptr, ptr, ptr, ptr)",
        "KernelComputeV2": "status(ptr, ptr)",
        "InferOutputShapeFn": "status(ptr, ptr)",
        "GetStartVersion": "int(ptr)",
        "GetEndVersion": "int(ptr)",
        "GetMayInplace": "size(ptr, ptr)",
        "ReleaseMayInplace": "void(ptr, ptr)",
        "GetAliasMap": "size(ptr, ptr)",
        "ReleaseAliasMap": "void(ptr, ptr)",
    },
    "OrtDataTransferImpl": {
        "ort_version_supported": "uint32",
        "Release": "void(ptr)",
        "CanCopy": "bool(ptr, ptr, ptr)",
        "CopyTensors": "status(ptr, ptr, ptr, ptr, size)",
    },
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
        "Sync": "status(ptr)",
        "CreateProfiler": "status(ptr, ptr)",
        "IsGraphCaptureEnabled": "bool(ptr)",
        "IsGraphCaptured": "bool(ptr, int)",
        "ReplayGraph": "status(ptr, int)",
        "GetGraphCaptureNodeAssignmentPolicy": "int(ptr)",
        "GetAvailableResource": "status(ptr, ptr)",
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
        "InitGraphicsInterop": "status(ptr, ptr, ptr)",
        "DeinitGraphicsInterop": "status(ptr, ptr)",
    },
    "OrtEpProfilerImpl": {
        "ort_version_supported": "uint32",
        "Release": "void(ptr)",
        "StartProfiling": "status(ptr, int64)",
        "StartEvent": "status(ptr, uint64)",
        "StopEvent": "status(ptr, uint64, ptr)",
        "EndProfiling": "status(ptr, ptr)",
    },
    "OrtKernelImpl": {
        "ort_version_supported": "uint32",
        "flags": "uint32",
        "Compute": "status(ptr, ptr)",
        "Release": "void(ptr)",
        "PrePackWeight": "status(ptr, ptr, int, ptr, ptr, ptr)",
        "SetSharedPrePackedWeight": "status(ptr, ptr, ptr, size, int)",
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
    "OrtSyncNotificationImpl": {
        "ort_version_supported": "uint32",
        "Release": "void(ptr)",
        "Activate": "status(ptr)",
        "WaitOnDevice": "status(ptr, ptr)",
        "WaitOnHost": "status(ptr)",
    },
    "OrtSyncStreamImpl": {
        "ort_version_supported": "uint32",
        "Release": "void(ptr)",
        "GetHandle": "ptr(ptr)",
        "CreateNotification": "status(ptr, ptr)",
        "Flush": "status(ptr)",
        "OnSessionRunEnd": "status(ptr)",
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


class OrtAllocatorType(IntEnum):
    OrtInvalidAllocator = -1
    OrtDeviceAllocator = 0
    OrtArenaAllocator = 1
    OrtReadOnlyAllocator = 2


class OrtCompiledModelCompatibility(IntEnum):
    OrtCompiledModelCompatibility_EP_NOT_APPLICABLE = 0
    OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL = 1
    OrtCompiledModelCompatibility_EP_SUPPORTED_PREFER_RECOMPILATION = 2
    OrtCompiledModelCompatibility_EP_UNSUPPORTED = 3


class OrtCustomOpInputOutputCharacteristic(IntEnum):
    INPUT_OUTPUT_REQUIRED = 0
    INPUT_OUTPUT_OPTIONAL = 1
    INPUT_OUTPUT_VARIADIC = 2


class OrtDeviceMemoryType(IntEnum):
    OrtDeviceMemoryType_DEFAULT = 0
    OrtDeviceMemoryType_HOST_ACCESSIBLE = 5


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


class OrtMemType(IntEnum):
    OrtMemTypeCPUInput = -2
    OrtMemTypeCPUOutput = -1
    OrtMemTypeCPU = -1
    OrtMemTypeDefault = 0


class OrtMemoryInfoDeviceType(IntEnum):
    OrtMemoryInfoDeviceType_CPU = 0
    OrtMemoryInfoDeviceType_GPU = 1
    OrtMemoryInfoDeviceType_FPGA = 2
    OrtMemoryInfoDeviceType_NPU = 3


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


class OrtProfilingEventCategory(IntEnum):
    OrtProfilingEventCategory_SESSION = 0
    OrtProfilingEventCategory_NODE = 1
    OrtProfilingEventCategory_KERNEL = 2
    OrtProfilingEventCategory_API = 3
