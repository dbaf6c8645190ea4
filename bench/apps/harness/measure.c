/* Measures a call on each side, and holds the sides to the same answer. */
#include <stdarg.h>

#include "harness.h"

const char *const side_names[SIDES] = { "native", "enclave" };

const char *named(const char *format, ...)
{
	static char name[96];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(name, sizeof(name), format, arguments);
	va_end(arguments);
	return name;
}

u64 measure(struct instance *instance, struct call call, double operations, const char *name)
{
	struct reading before = meter_read_at_rest();
	u64 answer = ecall_on(instance, 0, &call);

	report_cost(meter_since(before), operations, "%s.%s", name,
		    side_names[instance->enclave ? ENCLAVE : NATIVE]);
	return answer;
}

void same_answers(const u64 answers[SIDES], const char *name)
{
	if (answers[NATIVE] != answers[ENCLAVE])
		fail(__FILE__, __LINE__, "%s gave %#lx in the enclave, but %#lx natively", name,
		     answers[ENCLAVE], answers[NATIVE]);
}

void compare(struct instance *const pair[SIDES], struct call call, const char *name)
{
	struct call once = call;
	u64 answers[SIDES];

	once.a = 1;
	EACH_SIDE(side) {
		ecall_on(pair[side], 0, &once);
		answers[side] = measure(pair[side], call, call.a, name);
	}
	same_answers(answers, name);
}
