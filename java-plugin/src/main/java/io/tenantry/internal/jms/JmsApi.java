package io.tenantry.internal.jms;

import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.util.Arrays;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/**
 * Calls JMS by name. Its two packages have the same interfaces and methods, but no common type.
 *
 * @param <E> the package's {@code JMSException}
 */
final class JmsApi<E extends Exception> {
  private final Class<E> failure;
  private final Map<String, Class<?>> types = new ConcurrentHashMap<>();
  private final Map<String, Method> methods = new ConcurrentHashMap<>();

  JmsApi(Class<E> failure) {
    this.failure = failure;
  }

  /** Whether an object is of the JMS type with this simple name. */
  boolean is(Object object, String type) {
    return type(type).isInstance(object);
  }

  /**
   * Calls a method that is given as {@code Interface.method}. The number of arguments must tell it
   * from its overloads, and be the same in every call.
   */
  Object call(Object target, String name, Object... arguments) throws E {
    Method method = methods.get(name);
    if (method == null) {
      method = find(name, arguments.length);
      methods.put(name, method);
    }
    try {
      return method.invoke(target, arguments);
    } catch (InvocationTargetException wrapper) {
      Throwable thrown = wrapper.getCause();
      if (thrown instanceof RuntimeException) {
        throw (RuntimeException) thrown;
      }
      if (thrown instanceof Error) {
        throw (Error) thrown;
      }
      throw failure.cast(thrown);
    } catch (IllegalAccessException error) {
      throw new IllegalStateException("cannot call " + name, error);
    }
  }

  /** A {@code MessageFormatException}. */
  E badFormat(String reason) {
    try {
      return failure.cast(
          type("MessageFormatException").getConstructor(String.class).newInstance(reason));
    } catch (ReflectiveOperationException error) {
      throw new IllegalStateException(reason, error);
    }
  }

  private Method find(String name, int arguments) {
    String[] parts = name.split("\\.");
    return Arrays.stream(type(parts[0]).getMethods())
        .filter(it -> it.getName().equals(parts[1]) && it.getParameterCount() == arguments)
        .findAny()
        .orElseThrow(() -> new IllegalStateException("this JMS API lacks " + name));
  }

  private Class<?> type(String name) {
    Class<?> type = types.get(name);
    if (type == null) {
      try {
        type =
            Class.forName(failure.getPackageName() + "." + name, false, failure.getClassLoader());
      } catch (ClassNotFoundException error) {
        throw new IllegalStateException("this JMS API lacks " + name, error);
      }
      types.put(name, type);
    }
    return type;
  }
}
