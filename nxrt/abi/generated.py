"""The slots, offsets and enums of ORT that nxrt uses. Written by scripts/generate_abi.py."""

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
        "FillStringTensor": (52, "status(ptr, ptr, size)"),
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

STRUCTS: dict[str, dict[str, tuple[int, str]]] = {
    "OrtAllocator": {
        "Alloc": (8, "ptr(ptr, size)"),
        "Free": (16, "void(ptr, ptr)"),
        "Info": (24, "ptr(ptr)"),
        "Reserve": (32, "ptr(ptr, size)"),
    },
    "OrtCustomOp": {
        "GetName": (16, "str(ptr)"),
        "GetExecutionProviderType": (24, "str(ptr)"),
        "GetInputType": (32, "int(ptr, size)"),
        "GetInputTypeCount": (40, "size(ptr)"),
        "GetOutputType": (48, "int(ptr, size)"),
        "GetOutputTypeCount": (56, "size(ptr)"),
        "GetInputCharacteristic": (80, "int(ptr, size)"),
        "GetOutputCharacteristic": (88, "int(ptr, size)"),
        "GetInputMemoryType": (96, "int(ptr, size)"),
    },
    "OrtDataTransferImpl": {
        "Release": (8, "void(ptr)"),
        "CanCopy": (16, "bool(ptr, ptr, ptr)"),
        "CopyTensors": (24, "status(ptr, ptr, ptr, ptr, size)"),
    },
    "OrtEp": {
        "GetName": (8, "str(ptr)"),
        "GetCapability": (16, "status(ptr, ptr, ptr)"),
        "Compile": (24, "status(ptr, ptr, ptr, size, ptr, ptr)"),
        "ReleaseNodeComputeInfos": (32, "void(ptr, ptr, size)"),
        "OnRunStart": (64, "status(ptr, ptr)"),
        "OnRunEnd": (72, "status(ptr, ptr, bool)"),
        "GetCompiledModelCompatibilityInfo": (96, "str(ptr, ptr)"),
        "GetKernelRegistry": (104, "status(ptr, ptr)"),
        "Sync": (120, "status(ptr)"),
        "CreateProfiler": (128, "status(ptr, ptr)"),
    },
    "OrtEpFactory": {
        "GetName": (8, "str(ptr)"),
        "GetVendor": (16, "str(ptr)"),
        "GetSupportedDevices": (24, "status(ptr, ptr, size, ptr, size, ptr)"),
        "CreateEp": (32, "status(ptr, ptr, ptr, size, ptr, ptr, ptr)"),
        "ReleaseEp": (40, "void(ptr, ptr)"),
        "GetVendorId": (48, "uint32(ptr)"),
        "GetVersion": (56, "str(ptr)"),
        "ValidateCompiledModelCompatibilityInfo": (64, "status(ptr, ptr, size, str, ptr)"),
        "CreateAllocator": (72, "status(ptr, ptr, ptr, ptr)"),
        "ReleaseAllocator": (80, "void(ptr, ptr)"),
        "CreateDataTransfer": (88, "status(ptr, ptr)"),
        "IsStreamAware": (96, "bool(ptr)"),
        "CreateSyncStreamForDevice": (104, "status(ptr, ptr, ptr, ptr)"),
        "GetNumCustomOpDomains": (128, "status(ptr, ptr)"),
        "GetCustomOpDomains": (136, "status(ptr, ptr, size)"),
    },
    "OrtEpProfilerImpl": {
        "Release": (8, "void(ptr)"),
        "StartProfiling": (16, "status(ptr, int64)"),
        "EndProfiling": (40, "status(ptr, ptr)"),
    },
    "OrtKernelImpl": {
        "Compute": (8, "status(ptr, ptr)"),
        "Release": (16, "void(ptr)"),
    },
    "OrtNodeComputeInfo": {
        "CreateState": (8, "status(ptr, ptr, ptr)"),
        "Compute": (16, "status(ptr, ptr, ptr)"),
        "ReleaseState": (24, "void(ptr, ptr)"),
    },
    "OrtNodeFusionOptions": {
        "drop_constant_initializers": (4, "bool"),
    },
    "OrtSyncNotificationImpl": {
        "Release": (8, "void(ptr)"),
        "Activate": (16, "status(ptr)"),
        "WaitOnDevice": (24, "status(ptr, ptr)"),
        "WaitOnHost": (32, "status(ptr)"),
    },
    "OrtSyncStreamImpl": {
        "Release": (8, "void(ptr)"),
        "GetHandle": (16, "ptr(ptr)"),
        "CreateNotification": (24, "status(ptr, ptr)"),
        "Flush": (32, "status(ptr)"),
        "OnSessionRunEnd": (40, "status(ptr)"),
    },
}


class ONNXTensorElementDataType(IntEnum):
    ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED = 0
    ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING = 8
    ONNX_TENSOR_ELEMENT_DATA_TYPE_COMPLEX64 = 14
    ONNX_TENSOR_ELEMENT_DATA_TYPE_COMPLEX128 = 15


class ONNXType(IntEnum):
    ONNX_TYPE_TENSOR = 1
    ONNX_TYPE_SEQUENCE = 2
    ONNX_TYPE_MAP = 3
    ONNX_TYPE_OPAQUE = 4
    ONNX_TYPE_SPARSETENSOR = 5
    ONNX_TYPE_OPTIONAL = 6


class OrtAllocatorType(IntEnum):
    OrtDeviceAllocator = 0
    OrtArenaAllocator = 1


class OrtCompiledModelCompatibility(IntEnum):
    OrtCompiledModelCompatibility_EP_NOT_APPLICABLE = 0
    OrtCompiledModelCompatibility_EP_SUPPORTED_OPTIMAL = 1
    OrtCompiledModelCompatibility_EP_SUPPORTED_PREFER_RECOMPILATION = 2
    OrtCompiledModelCompatibility_EP_UNSUPPORTED = 3


class OrtCustomOpInputOutputCharacteristic(IntEnum):
    INPUT_OUTPUT_REQUIRED = 0
    INPUT_OUTPUT_OPTIONAL = 1


class OrtDeviceMemoryType(IntEnum):
    OrtDeviceMemoryType_DEFAULT = 0
    OrtDeviceMemoryType_HOST_ACCESSIBLE = 5


class OrtErrorCode(IntEnum):
    ORT_FAIL = 1
    ORT_INVALID_ARGUMENT = 2
    ORT_RUNTIME_EXCEPTION = 6


class OrtHardwareDeviceType(IntEnum):
    OrtHardwareDeviceType_CPU = 0
    OrtHardwareDeviceType_GPU = 1


class OrtLoggingLevel(IntEnum):
    ORT_LOGGING_LEVEL_INFO = 1
    ORT_LOGGING_LEVEL_WARNING = 2
    ORT_LOGGING_LEVEL_ERROR = 3


class OrtMemType(IntEnum):
    OrtMemTypeCPUInput = -2
    OrtMemTypeCPUOutput = -1
    OrtMemTypeDefault = 0


class OrtMemoryInfoDeviceType(IntEnum):
    OrtMemoryInfoDeviceType_CPU = 0
    OrtMemoryInfoDeviceType_GPU = 1


class OrtOpAttrType(IntEnum):
    ORT_OP_ATTR_INT = 1
    ORT_OP_ATTR_INTS = 2
    ORT_OP_ATTR_FLOAT = 3
    ORT_OP_ATTR_FLOATS = 4
    ORT_OP_ATTR_STRING = 5
    ORT_OP_ATTR_STRINGS = 6
    ORT_OP_ATTR_TENSOR = 8


class OrtProfilingEventCategory(IntEnum):
    OrtProfilingEventCategory_KERNEL = 2
