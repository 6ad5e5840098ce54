package retrygrpc

import (
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/descriptorpb"

	"github.com/retry/retry/retryclient"
)

// DefaultIdempotent reports whether a method, such as "/shop.Orders/Get", has
// the option idempotency_level set to IDEMPOTENT or NO_SIDE_EFFECTS. It looks in
// the generated code that is linked into the program. It guesses nothing from
// the method's name, and a method that it can't find is not idempotent.
func DefaultIdempotent(method string) bool {
	return getDeclaredIdempotency(method) != retryclient.NotIdempotent
}

func getDeclaredIdempotency(method string) retryclient.Idempotency {
	serviceName, methodName, _ := strings.Cut(strings.TrimPrefix(method, "/"), "/")
	found, _ := protoregistry.GlobalFiles.FindDescriptorByName(protoreflect.FullName(serviceName))
	service, ok := found.(protoreflect.ServiceDescriptor)
	if !ok {
		return retryclient.NotIdempotent
	}
	descriptor := service.Methods().ByName(protoreflect.Name(methodName))
	if descriptor == nil {
		return retryclient.NotIdempotent
	}
	options, _ := descriptor.Options().(*descriptorpb.MethodOptions)
	switch options.GetIdempotencyLevel() {
	case descriptorpb.MethodOptions_NO_SIDE_EFFECTS:
		return retryclient.ReadOnly
	case descriptorpb.MethodOptions_IDEMPOTENT:
		return retryclient.Idempotent
	default:
		return retryclient.NotIdempotent
	}
}
