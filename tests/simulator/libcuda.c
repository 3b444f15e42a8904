// The one symbol through which programs find the CUDA driver's functions. driver.py supplies them.
void* (*find_function)(const char* name);

int cuGetProcAddress_v2(const char* name, void** function, int version, unsigned long long flags,
                        int* status) {
  *function = find_function(name);
  if (status) *status = !*function;
  return 0;
}
