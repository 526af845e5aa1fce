/* Prints what libibumad calls each class, method, attribute and status. */

#include <infiniband/umad_str.h>
#include <stdio.h>

int main(void)
{
	const int classes[] = { 0x01, 0x03, 0x04, 0x07, 0x81 };

	for (int code = 0; code < 256; code++) {
		printf("class %x %s\n", code, umad_class_str(code));
		printf("status %x %s\n", code, umad_common_mad_status_str(htons(code)));
		printf("SA status %x %s\n", code, umad_sa_mad_status_str(htons(code << 8)));
		for (int i = 0; i < 5; i++) {
			printf("method %x %x %s\n", classes[i], code, umad_method_str(classes[i], code));
			printf("attribute %x %x %s\n", classes[i], code,
			       umad_attribute_str(classes[i], htons(code)));
		}
	}
	return 0;
}
